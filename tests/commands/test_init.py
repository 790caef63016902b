import json
import tomllib

import pytest

from expcore import UserError
from expcore.commands.init import SHIPPED, WORKFLOW, template_files
from expcore.plan.packages import PIN, Release, other_release, pin_text, read_pin, source_url
from tests.harness import REPOSITORY

COMMIT = "a" * 40


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_wheel_holds_the_files_that_init_writes():
    hatch = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["hatch"]
    included = hatch["build"]["targets"]["wheel"]["force-include"]
    assert included == {name: f"expcore/commands/template/{name}" for name in SHIPPED}


def test_the_template_is_this_repository_but_for_the_pin_and_portable():
    files = template_files(Release("1.0"))
    assert {"project/models.py", "stages/plots/curves.json", WORKFLOW} <= files.keys()
    assert f"-r {PIN}\n" in files.pop("requirements.txt").decode()
    del files[PIN]
    files["dvc.yaml"] = files["dvc.yaml"].replace(f"- {PIN}\n".encode(), b"- expcore\n")
    assert b"portable: false" in files["params.yaml"]
    files["params.yaml"] = files["params.yaml"].replace(b"portable: false", b"portable: true ")
    assert files == {name: (REPOSITORY / name).read_bytes() for name in files}


def test_it_makes_the_folder_and_a_repository_and_commits_nothing(space, command):
    assert "cd 'a/new one'" in command("init", "a/new one")
    space.root /= "a/new one"
    assert space.git("rev-parse", "--show-prefix") == ""
    assert space.git("rev-list", "--all") == ""
    assert (space / ".dvc/config").is_file()


def test_a_second_time_changes_nothing(space, command):
    command("init")
    before = contents(space.root)
    assert command("init") == "No file was missing.\n"
    assert contents(space.root) == before


def test_an_existing_repository_keeps_its_files_and_learns_what_to_merge(space, command):
    space.git("init", "-q")
    space.write(".gitignore", "\ufeff/runs/\r\n*.bak\r\n")
    space.write("requirements.txt", "timm\n")
    space.write(".dvc/config", "[core]\n    remote = store\n")
    for name in ("dvc.yaml", "params.yaml", "project/models.py", ".github"):
        space.write(name, "# mine\n")
    (space / ".dvcignore").symlink_to("nowhere")
    space.commit()
    before = contents(space.root)

    output = command("init")
    assert before.items() <= contents(space.root).items()
    assert not (space / "nowhere").exists()
    assert (space / "stages/evaluate.py").is_file()
    assert "    /.expcore/\n" in output
    assert "    /runs/\n" not in output
    for advice in (
        f"requirements.txt: add these lines\n    -r {PIN}",
        ".dvc/config: to keep DVC offline",
        "dvc.yaml: it needs expcore's stages",
        "params.yaml: it needs expcore's keys",
        "project/models.py: it differs",
        ".github: expcore needs a folder",
        ".dvcignore: it cannot be read",
    ):
        assert f"Kept your {advice}" in output
    assert "Once those are merged" in output


def test_a_subfolder_shares_the_dvc_repository_above_it(space, command):
    command("init")
    command("init", "second")
    assert (space / "second/dvc.yaml").is_file()
    assert not (space / "second/.dvc").exists()
    assert not (space / "second/.git").exists()


def test_a_folder_that_the_repository_above_ignores_gets_its_own(space, command):
    command("init")
    space.append(".gitignore", "/scratch/\n")
    command("init", "scratch/trial")
    assert (space / "scratch/trial/.git").is_dir()
    assert (space / "scratch/trial/.dvc/config").is_file()


@pytest.mark.parametrize(
    ("args", "message"),
    [(["notes"], "is a file"), (["notes/below"], "Cannot write"), (["--pin"], "run `expcore init` first")],
)
def test_mistakes(space, command, args, message):
    space.write("notes", "")
    with pytest.raises(UserError, match=message):
        command("init", *args)


def test_without_git_nothing_is_written(space, command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="Install git"):
        command("init")
    assert not contents(space.root)


def test_only_the_pin_option_moves_the_pin(space, command):
    command("init")
    current = read_pin(space.root)
    space.write(PIN, pin_text(Release("0.0.1", "https://example.com/expcore.whl")))
    assert "expcore init --pin" in command("init")
    assert read_pin(space.root).version == "0.0.1"
    assert "retrains" in command("init", "--pin")
    assert read_pin(space.root) == current
    assert "already pins" in command("init", "--pin")


@pytest.mark.parametrize(
    ("record", "url"),
    [
        (
            {"url": "https://me:secret@example.com/e.git", "vcs_info": {"vcs": "git", "commit_id": COMMIT}},
            f"git+https://example.com/e.git@{COMMIT}",
        ),
        (
            {"url": "ssh://git@example.com/e", "vcs_info": {"vcs": "git", "commit_id": COMMIT}},
            f"git+ssh://git@example.com/e@{COMMIT}",
        ),
        (
            {"url": "https://example.com/e.zip?token=secret", "subdirectory": "lib", "archive_info": {}},
            "https://example.com/e.zip#subdirectory=lib",
        ),
        ({}, None),
    ],
)
def test_the_pin_names_the_source_without_credentials(record, url):
    assert source_url(json.dumps(record)) == url


def test_a_pin_of_unknown_source_never_asks_an_index(space):
    space.write(PIN, pin_text(Release("1.0")))
    assert all(line.startswith("#") for line in (space / PIN).read_text().splitlines())
    assert read_pin(space.root) == Release("1.0")


def test_another_commit_of_the_same_version_is_another_release():
    pinned = Release("1.0", f"git+https://example.com/e@{COMMIT}")
    assert other_release(pinned, Release("1.0", f"git+file:///mirror@{COMMIT}")) == []
    (problem,) = other_release(pinned, Release("1.0", f"git+https://example.com/e@{'b' * 40}"))
    assert "--force-reinstall" in problem
