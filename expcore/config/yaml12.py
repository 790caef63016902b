"""Reads and writes YAML 1.2, as DVC does. PyYAML alone follows 1.1."""

import re
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from expcore.errors import UserError

MOST_BYTES = 1_000_000
MOST_DEPTH = 64
MOST_VALUES = 100_000  # An alias counts as all the values that it stands for.

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*"
_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": r"(?!_)[-+]?(0b[01_]+|0o[0-7_]+|0x[0-9a-fA-F_]+|[0-9_]+)",
    # As in DVC, a number that starts with its point needs a sign in its exponent.
    "float": rf"[-+]?({_DIGITS}\.[0-9_]*([eE][-+]?[0-9]+)?|{_DIGITS}[eE][-+]?[0-9]+"
    r"|\.[0-9_]+([eE][-+][0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": "<<",
    "timestamp": r"\d{4}-\d\d-\d\d"
    r"|\d{4}-\d\d?-\d\d?([Tt]|[ \t]+)\d\d?:\d\d:\d\d(\.\d*)?([ \t]*(Z|[-+]\d\d?(:\d\d)?))?",
}


class Date(str):
    """Keeps the text of a date that was written without quotes."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = 0
        self._values = 0
        self._extents: dict[int, tuple[int, int]] = {}

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        # The scanner looks far ahead through open brackets, before any node is composed.
        if self.flow_level > MOST_DEPTH:
            raise self._refusal(f"is nested more than {MOST_DEPTH} levels deep")
        super().fetch_flow_collection_start(TokenClass)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MOST_DEPTH + 1:
            raise self._refusal(f"is nested more than {MOST_DEPTH} levels deep")
        before = self._values
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if not alias:
            self._values += 1
            height = 1 + max((self._extents[id(child)][1] for child in _children(node)), default=0)
            self._extents[id(node)] = (self._values - before, height)
            if isinstance(node, yaml.MappingNode):
                _refuse_repeated_keys(node)
        elif id(node) not in self._extents:
            raise self._refusal("has an alias inside its own anchor")
        else:
            self._values += self._extents[id(node)][0]
        if self._values > MOST_VALUES:
            raise self._refusal(f"holds more than {MOST_VALUES:,} values, with its aliases written out")
        if self._depth + self._extents[id(node)][1] > MOST_DEPTH + 1:
            raise self._refusal(f"is nested more than {MOST_DEPTH} levels deep")
        return node

    def _refusal(self, problem: str) -> yaml.MarkedYAMLError:
        problem = f"the file {problem}. Move bulky values into a data file"
        return yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())


class _Dumper(yaml.SafeDumper):
    """Quotes text that either version of YAML would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    lines: dict[tuple[str, str], int] = {}
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            continue
        if (first := lines.get((key.tag, key.value))) is not None:
            problem = f"duplicate key {key.value!r}, first given on line {first}. Keep one of the two"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        lines[key.tag, key.value] = key.start_mark.line + 1


def _number(loader: _Loader, node: yaml.ScalarNode) -> int | float:
    text = node.value.replace("_", "")
    try:
        if node.tag == _TAG + "float":
            return float(re.sub(r"\.(?=inf|nan)", "", text.lower()))
        return int(text, 0 if text.lstrip("+-")[:2] in ("0b", "0o", "0x") else 10)
    except ValueError:
        problem = f"{node.value[:40]!r} looks like a number but is not one. Put it in quotes"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


for _name, _pattern in _SCALARS.items():
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$", re.ASCII), None)
_Loader.add_constructor(_TAG + "int", _number)
_Loader.add_constructor(_TAG + "float", _number)
_Loader.add_constructor(_TAG + "timestamp", lambda loader, node: Date(node.value))


def parse_yaml(content: bytes, name: str) -> Any:
    return deepcopy(_parse(content, name))


@lru_cache(maxsize=8)  # A stage reads params.yaml and dvc.yaml several times, to see whether they changed.
def _parse(content: bytes, name: str) -> Any:
    if len(content) > MOST_BYTES:
        raise UserError(f"{name} is larger than 1 MB. Move bulky values into a data file.")
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        context = f" ({error.context})" if error.context else ""
        at_tab = mark and mark.buffer and mark.buffer.startswith("\t", mark.pointer)
        hint = " Indent with spaces, not tabs." if at_tab else ""
        raise UserError(f"{name}{line}: {error.problem}{context}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{name} is not UTF-8 text (byte {error.position}). Save it as UTF-8.") from None


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return parse_yaml(file.read(MOST_BYTES + 1), path.name)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def to_yaml(value: Any, width: int = 80) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=width)
