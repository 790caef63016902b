"""Makes the release's archive of fixtures with its own code: `python -m tests.release.make_fixtures`.

Each earlier archive came from this script in the same way, and stays as it is. `tar -tf` lists the files.

- finished/ is a project after `dvc repro` with two seeds, and has runs/, results/ and DVC's cache.
- killed/ is the same project after a SIGKILL in step 16 of 18 of seed 0. It has checkpoints of steps 7
  and 14, and the best weights are those of step 12.
- script/ has a script and two of its runs: finished/, and stopped/, which got SIGTERM in step 7.
- study/ is a project with a variant, an export and the records of a sweep. Its variant has an EMA, and leaves
  `warmup` at the release's default.
"""

import getpass
import json
import platform
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

from tests.harness import REPOSITORY, wait_for
from tests.release.checkout import COMMIT, export_release, init_project, with_release

ARCHIVE = Path(__file__).with_name(f"{COMMIT}.tar.xz")
PARAMS = {
    "seeds": [0, 1],
    "data.path": "data/homes.csv",
    "data.params": {"label": "heating"},
    "model.target": "project.frozen.PartlyFrozen",
    "task.target": "project.zoo.Classifier",
    "optimizer.params.lr": 0.05,
    "scheduler": {"target": "expcore.schedules.WarmupCosine", "params": {"warmup": 2}},
    "train.epochs": 3,
    "train.batch_size": 9,
    "train.ema": {"decay": 0.8, "warmup": False},
    "train.keep_every": 6,
    "train.device": "cpu",
    "runtime.checkpoint_steps": 7,
}
VARIANTS = {"averaged": {"train": {"ema": {"decay": 0.5}}}}
LEFT_OUT = {".git", "__pycache__", "tmp", "locks", ".lock", "digests-1.json", "sources-1.json"}


def make_runs(folder, release):
    finished = init_project(folder / "finished", release)
    (finished / "data/digits.csv").unlink()
    script = with_release(folder / "script", release)
    shutil.move(finished / "script.py", script.root)
    finished.set(PARAMS)
    finished.commit()

    with closing(with_release(finished.copy(folder / "killed").root, release)) as killed:
        process = killed.start_until("loss:15", "dvc", "repro", env={"ZOO_SEED": "0"})
        wait_for(lambda: any(killed.root.glob(".expcore/attempts/*/checkpoints/step-000000014.pt")))
        process.trainer.suspend()  # The trainer would save and stop if it saw dvc die first.
    study = with_release(finished.copy(folder / "study").root, release)
    study.set({"train.ema": None, "train.keep_every": None, "variants": VARIANTS})
    study.write("lr.yaml", "trials: 2\nspace: {optimizer.params.lr: {low: 0.01, high: 0.1}}\n")
    study.commit()
    study.dvc("repro")
    study.run("python", "-m", "expcore", "export")
    study.run("python", "-m", "expcore", "sweep", "lr.yaml")
    (study / "export/model.pt2").unlink()  # It names the files of this machine.
    finished.dvc("repro")
    script.run("python", "-m", "script", "finished")
    script.run("python", "-m", "script", "stopped", 7, code=75)

    for space in (finished, killed, script, study):
        scrub(space.root)
    for space in (finished, study):
        shutil.rmtree(space / ".dvc/cache")
        space.dvc("commit", "--force")  # Scrubbing changed the hash of runs/train.
    return [finished.root, killed.root, script.root, study.root]


def scrub(root):
    for path in root.rglob("provenance.json"):
        record = json.loads(path.read_bytes())
        for start in (record, *record["starts"]):
            start["host"] = "host"
        path.write_text(json.dumps(record, indent=2) + "\n")
    for path in root.rglob("attempt.json"):
        path.write_text(path.read_text().replace(str(root), "."))
    for path in root.glob(".expcore/sweeps/*/trials/*/report.json"):
        path.unlink()
    for path in root.rglob("train.log"):
        path.write_text(path.read_text().replace(str(root), "."))


def require_anonymous(path, private):
    """Fails if the text in a file names any of `private`. In a checkpoint, the text is in the pickle."""
    content = path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            content = b"\n".join(
                name.encode() + b"\n" + (b"" if "/data/" in name else archive.read(name))
                for name in archive.namelist()
            )
    content = content.replace(b"(root)", b"")  # This is a row of the parameter table, not the user.
    for text in private:
        assert not re.search(rb"\b%b\b" % re.escape(text.strip("/").encode()), content), f"{path} has {text}."


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        roots = make_runs(folder, export_release(folder / "release"))
        files = [
            path
            for root in roots
            for path in sorted(root.rglob("*"))
            if path.is_file() and LEFT_OUT.isdisjoint(path.relative_to(root).parts)
        ]
        private = [str(folder), str(REPOSITORY), sys.prefix, platform.node(), getpass.getuser()]
        for path in files:
            require_anonymous(path, private)
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            for path in files:
                entry = tarfile.TarInfo(path.relative_to(folder).as_posix())  # It has no owner and no time.
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(entry, file)
    print(f"Wrote {len(files)} files to {ARCHIVE}, in {ARCHIVE.stat().st_size // 1000} kB.")


if __name__ == "__main__":
    main()
