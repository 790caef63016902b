"""Rules for the package as a whole."""

import ast
import re
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions

from tests.harness import REPOSITORY

FILES = sorted((REPOSITORY / "expcore").rglob("*.py"))
NODES = [node for path in FILES for node in ast.walk(ast.parse(path.read_bytes()))]


def repeated(names):
    return sorted(name for name, count in Counter(names).items() if count > 1)


def normalized(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_each_imported_package_is_declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [
        each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra
    ]
    declared = {normalized(each) for each in [*project["dependencies"], *extras]}
    modules = [alias.name for node in NODES if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in NODES if isinstance(node, ast.ImportFrom)]
    imported = {name.partition(".")[0] for name in modules} - {"expcore", *sys.stdlib_module_names}
    providers = packages_distributions()
    assert "torch" in imported
    assert [name for name in imported if not declared & set(map(normalized, providers[name]))] == []


def test_no_two_classes_share_a_name():
    assert repeated(node.name for node in NODES if isinstance(node, ast.ClassDef)) == []
