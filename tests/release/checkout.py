"""Takes the release out of git, and starts a project with it."""

import re
import shutil
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

from tests.harness import REPOSITORY, Workspace

COMMIT = "4ebd66a"
USER_FILES = Path(__file__).with_name("user")


def export_release(folder):
    """Writes the release's files into `folder`, and returns it."""
    done = subprocess.run(["git", "archive", COMMIT], cwd=REPOSITORY, capture_output=True)
    if done.returncode:
        sys.exit(
            f"git cannot read the release, commit {COMMIT}: {done.stderr.decode().strip()}\n"
            "In a shallow clone, run `git fetch --unshallow`."
        )
    with tarfile.open(fileobj=BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def with_release(root, release):
    """Returns a workspace whose commands import expcore from the folder `release`."""
    space = Workspace(root)
    space.root.mkdir(exist_ok=True)
    space.env["PYTHONPATH"] = str(release)
    imported = space.run("python", "-c", "import expcore; print(expcore.__file__)").stdout.strip()
    assert Path(imported).is_relative_to(release), f"expcore came from {imported}, not from {release}."
    return space


def init_project(root, release):
    """Returns the project that the release's `expcore init` writes, with a user's files added."""
    space = with_release(root, release)
    space.run("python", "-m", "expcore", "init", ".")
    pin = "requirements-expcore.txt"  # It names the folder that expcore was installed from.
    space.write(pin, re.sub(r"expcore @ \S+", "expcore @ file:///expcore", (space / pin).read_text()))
    shutil.copy(REPOSITORY / "tests/zoo.py", space / "project")
    shutil.copy(USER_FILES / "frozen.py", space / "project")
    shutil.copy(USER_FILES / "script.py", space.root)
    space.write("data/homes.csv", homes())
    return space


def homes():
    """Returns a table of 80 rows with numbers, categories and missing values."""
    rows = ["area,age,district,heating,price"]
    for row in range(80):
        area, age, district = 40 + row * 37 % 90, row * 11 % 50, row % 3
        cells = [
            area,
            "NA" if row % 7 == 0 else age,
            "" if row % 13 == 0 else ("north", "south", "east")[district],
            ("gas", "oil", "wood")[(area // 30 + (row % 5 == 0)) % 3],
            1000 * area - 300 * age + 5000.5 * district,
        ]
        rows.append(",".join(map(str, cells)))
    return "\n".join(rows) + "\n"
