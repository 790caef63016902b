"""What `import expcore` gives."""

import re
import subprocess
import sys
from operator import attrgetter

import pytest

import expcore
from tests.harness import REPOSITORY

MODULES = ("data", "diagnostics", "executors", "lightning", "models", "muon", "schedules", "tasks")
PAGES = [
    *(REPOSITORY / "examples").rglob("*.py"),
    *(REPOSITORY / "examples").rglob("*.yaml"),
    *(path for path in (REPOSITORY / "docs").glob("*.md") if path.name != "architecture.md"),
    REPOSITORY / "README.md",
]


def documented_names():
    """The dotted names below expcore that the manual and the examples use, except the stage scripts' own."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in PAGES)
    names = set(re.findall(r"(?<![\w/.])(?<!from )expcore\.(\w+(?:\.\w+)*)", text)) - {"txt", "tex"}
    for module, imported in re.findall(r"from expcore\.?([\w.]*) import (\w+(?:, \w+)*)", text):
        names |= {f"{module}.{name}".lstrip(".") for name in imported.split(", ")}
    return sorted(name for name in names if not name.startswith(("cli.", "pipeline.")))


@pytest.mark.parametrize("name", documented_names())
def test_a_documented_name_is_exported(name):
    first, *rest = name.split(".")
    assert first in (*expcore.__all__, *MODULES)
    if first in MODULES and rest:
        assert rest[0] in getattr(expcore, first).__all__
    attrgetter(name)(expcore)


def test_each_export_works_after_a_bare_import():
    code = "import expcore, sys; assert 'torch' not in sys.modules; expcore.muon.MuonWithAdamW; "
    code += "; ".join(f"expcore.{name}" for name in (*MODULES, *expcore.__all__))
    subprocess.run([sys.executable, "-c", code], check=True)
