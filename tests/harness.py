"""A small project in a folder of its own, driven as a user drives one."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import psutil

from expcore.config.yaml12 import read_yaml, to_yaml

REPOSITORY = Path(__file__).resolve().parent.parent
QUICK = {"seeds": [0], "train.epochs": 2, "train.device": "cpu", "model.params": {"channels": 4}}


def clean_environment(home):
    """This interpreter first on PATH, and nothing of the developer's own git and DVC settings."""
    env = {
        key: value for key, value in os.environ.items() if not key.startswith(("DVC_", "EXPCORE_", "GIT_"))
    }
    gitconfig = Path(home) / "gitconfig"
    gitconfig.write_text("[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n")
    return env | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]]),
        "GIT_CONFIG_GLOBAL": str(gitconfig),
        "DVC_SITE_CACHE_DIR": str(Path(home) / "dvc-site"),
        "DVC_GLOBAL_CONFIG_DIR": str(Path(home) / "dvc-config"),
        "DVC_NO_ANALYTICS": "1",
    }


def with_changes(settings, changes):
    """A copy of nested `settings` with dotted keys set."""
    settings = json.loads(json.dumps(settings))
    for dotted, value in changes.items():
        *sections, key = dotted.split(".")
        node = settings
        for section in sections:
            node = node.setdefault(section, {})
        node[key] = json.loads(json.dumps(value))
    return settings


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def replace_unseen(path, old, new):
    """Edit a file as `cp -p` or an archive with fixed times does: its size and mtime stay."""
    status = path.stat()
    path.write_text(path.read_text().replace(old, new, 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Workspace:
    def __init__(self, root):
        self.root = Path(root)
        self.root.parent.mkdir(parents=True, exist_ok=True)
        self.env = clean_environment(self.root.parent)
        self.started = []

    @classmethod
    def create(cls, root, changes=QUICK):
        """The shipped project, committed. It has tests/zoo.py as project.zoo."""
        space = cls(root)
        for folder in ("stages", "project", "data"):
            shutil.copytree(REPOSITORY / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("params.yaml", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore"):
            space.write(name, (REPOSITORY / name).read_text())
        space.write("dvc.yaml", (REPOSITORY / "dvc.yaml").read_text().replace("      - expcore\n", ""))
        space.write("project/zoo.py", (REPOSITORY / "tests/zoo.py").read_text())
        space.set({"train.portable": False})  # It cannot apply in a process that has imported torch.
        space.set(changes)
        space.git("init", "-q")
        space.commit()
        return space

    def copy(self, root, without=()):
        shutil.copytree(self.root, root, symlinks=True, ignore=shutil.ignore_patterns(*without))
        return Workspace(root)

    def __truediv__(self, name):
        return self.root / name

    def write(self, name, text):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_text(text, encoding="utf-8")

    def append(self, name, text):
        self.write(name, (self / name).read_text(encoding="utf-8") + text)

    def json(self, name):
        return json.loads((self / name).read_bytes())

    def set(self, changes):
        """Set dotted keys in params.yaml."""
        self.write("params.yaml", to_yaml(with_changes(read_yaml(self / "params.yaml"), changes)))

    def run(self, *command, code=0, env=None, stdin="", timeout=900):
        """The finished process. `.output` has both its streams. `code=None` accepts any exit code."""
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.root,
            env=self.env | (env or {}),
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
        done.output = done.stdout + done.stderr
        assert code is None or done.returncode == code, f"{command} exited {done.returncode}:\n{done.output}"
        return done

    def dvc(self, *args, **options):
        return self.run("dvc", *args, **options)

    def expcore(self, *args, **options):
        return self.run("expcore", *args, **options)

    def git(self, *args):
        return self.run("git", *args).stdout.strip()

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "Work", "--allow-empty")
        return self.git("rev-parse", "HEAD")

    def start(self, *command, env=None):
        """A process in a group of its own. `.log` is the path of its output."""
        log = self.root.parent / f"{self.root.name}-{len(self.started)}.log"
        with log.open("w") as file:
            process = psutil.Popen(
                list(map(str, command)),
                cwd=self.root,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        process.log = log
        self.started.append(process)
        return process

    def kill(self, process):
        """SIGKILL it and all under it."""
        family = []
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        process.wait()
        wait_for(lambda: all(map(is_gone, family)))

    def start_until(self, cue, *command, env=None):
        """As `start`, and returns once the zoo waits at `cue`. `.trainer` is the process that waits."""
        flag = self.root.parent / f"flag-{len(self.started)}"
        process = self.start(*command, env={"ZOO_TRIP": f"{cue}:wait", "ZOO_FLAG": str(flag), **(env or {})})
        wait_for(lambda: (flag.exists() and flag.read_text()) or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()
        process.trainer, process.go_on = psutil.Process(int(flag.read_text())), flag.unlink
        return process

    def attempts(self):
        return json.loads(self.expcore("attempts", "--json").stdout)

    def page_rows(self):
        """The rows that the live page is served, by name."""
        from expcore.commands.ui.catalog import Catalog

        with chdir(self.root):
            return {row["name"]: row for row in Catalog(self.root).answer("/api/table", {})["rows"]}

    def starts(self, seed=0):
        """The step at which each start of the finished run began."""
        return [start["step"] for start in self.json(f"runs/train/{seed}/provenance.json")["starts"]]

    def uninterrupted(self, seed=0):
        """The outcome of today's inputs, trained in one go in another folder."""
        other = self.copy(
            self.root.with_name("uninterrupted"), without=(".expcore", "runs", "results", "tmp")
        )
        try:
            other.stages()
            return other.outcome(seed)
        finally:
            shutil.rmtree(other.root)

    def close(self):
        for process in self.started:
            self.kill(process)

    def outcome(self, seed=0):
        """The bytes that must not depend on how the run went."""
        names = [f"runs/train/{seed}/model.safetensors", f"runs/train/{seed}/history.csv"]
        files = [
            *map(self.root.joinpath, names),
            *(self / "runs/eval").rglob("*"),
            *self.root.glob("runs/variants/*/train/*/model.safetensors"),
            *self.root.glob("runs/variants/*/eval/**/*"),
            *(self / "results").rglob("*"),
        ]
        return {path.relative_to(self.root).as_posix(): path.read_bytes() for path in files if path.is_file()}

    @contextmanager
    def entered(self):
        """For calling the library in this process, which spares the seconds that torch takes to import."""

        from expcore.runs.modules import local_modules

        def forget():  # the tests' own modules too, which a stage would take for the project's
            names = {*local_modules(), *(name for name in sys.modules if name.split(".")[0] == "project")}
            return {name: sys.modules.pop(name) for name in names - {"__main__", "__mp_main__"}}

        path, hidden, bytecode = list(sys.path), forget(), sys.dont_write_bytecode
        sys.path.insert(0, str(self.root))
        sys.dont_write_bytecode = True  # Python takes an edit within one second for no edit
        try:
            with chdir(self.root):
                yield
        finally:
            forget()
            sys.modules.update(hidden)
            sys.path[:], sys.dont_write_bytecode = path, bytecode

    def stages(self):
        """The four stages in this process, with no DVC. Returns the final table."""
        from expcore.pipeline.evaluate import evaluate_seed
        from expcore.pipeline.prepare import prepare_run
        from expcore.pipeline.summarize import summarize_seeds
        from expcore.pipeline.train import train_seed

        with self.entered():
            prepare_run()
            params = read_yaml(self / "params.yaml")
            for variant in (None, *params.get("variants", ())):
                for seed in params["seeds"]:
                    train_seed(seed, variant)
                    evaluate_seed(seed, variant)
            return summarize_seeds()
