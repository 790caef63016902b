"""Reads YAML 1.2 with ruamel.yaml, as DVC does, and writes it with PyYAML."""

from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import implicit_resolvers

from expcore.errors import UserError

MOST_BYTES = 1_000_000
MOST_DEPTH = 64
MOST_VALUES = 100_000  # An alias counts as all the values that it stands for.
_TOO_DEEP = f"is nested more than {MOST_DEPTH} levels deep"
_FIX = "Move bulky values into a data file"


class Date(str):
    """The text of a date that was written without quotes."""


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return parse_yaml(file.read(MOST_BYTES + 1), path.name)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def parse_yaml(content: bytes, name: str) -> Any:
    return deepcopy(_parse(content, name))


def parse_as_text(content: bytes) -> Any:
    """Parse a large file that a program wrote, with every scalar as text. A damaged one gives None.

    Without types YAML's versions agree, so this can use PyYAML's C parser, which is many times faster.
    """
    with suppress(yaml.YAMLError):
        return yaml.load(content, getattr(yaml, "CBaseLoader", yaml.BaseLoader))


def to_yaml(value: Any, width: int = 80) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=width)


def yaml_reader() -> YAML:
    """Make DVC's own reader, without the optional C parser, which crashes on very deep nesting."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    return reader


@lru_cache(maxsize=8)  # A stage reads params.yaml and dvc.yaml several times, to see whether they changed.
def _parse(content: bytes, name: str) -> Any:
    if len(content) > MOST_BYTES:
        raise UserError(f"{name} is larger than 1 MB. {_FIX}.")
    try:
        return yaml_reader().load(content)
    except MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        context = f" ({error.context})" if error.context else ""
        at_tab = getattr(mark, "buffer", None) and mark.buffer.startswith("\t", mark.pointer)
        hint = " Indent with spaces, not tabs." if at_tab else ""
        raise UserError(f"{name}{line}: {error.problem}{context}.{hint}") from None
    except ReaderError as error:
        raise UserError(f"{name} is not UTF-8 text (byte {error.position}). Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{name} {_TOO_DEEP}. {_FIX}.") from None


class _Constructor(SafeConstructor):
    """Checks a document before it builds the values, and gives the line of a value that it cannot build."""

    def construct_document(self, node: Node) -> Any:
        _count_values(node, ())
        return super().construct_document(node)

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, IndexError):
            problem = f"{node.value!r:.40} looks like a number but is not one. Put it in quotes"
            raise _error_at(node, problem) from None


class _Dumper(yaml.SafeDumper):
    """Quotes text that either version of YAML would read as something else, and writes no alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _count_values(node: Node, parents: tuple[Node, ...]) -> int:
    """Count a node's values with its aliases written out. Refuse too many, a loop, or a repeated key."""
    if node in parents:
        raise _error_at(node, "the file has an alias inside its own anchor. Write the value out")
    if len(parents) > MOST_DEPTH:
        raise _error_at(node, f"the file {_TOO_DEEP}. {_FIX}")
    count, children = 1, [] if isinstance(node, ScalarNode) else node.value
    if isinstance(node, MappingNode):
        _refuse_repeated_keys(node)
        children = [child for pair in children for child in pair]
    for child in children:
        if (count := count + _count_values(child, (*parents, node))) > MOST_VALUES:
            problem = f"the file has more than {MOST_VALUES:,} values, with its aliases written out"
            raise _error_at(node, f"{problem}. {_FIX}")
    return count


def _refuse_repeated_keys(node: MappingNode) -> None:
    """Refuse a key that is given twice. ruamel.yaml misses one in a mapping that merges another."""
    seen: dict[object, Node] = {}
    for key, _ in node.value:
        if isinstance(key, ScalarNode) and (first := seen.setdefault((key.tag, key.value), key)) is not key:
            line = first.start_mark.line + 1
            raise _error_at(key, f"duplicate key {key.value!r}, first given on line {line}. Keep one of them")


def _error_at(node: Node, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda constructor, node: Date(node.value))
for _versions, *_resolver in implicit_resolvers:
    if (1, 2) in _versions:
        _Dumper.add_implicit_resolver(*_resolver)
