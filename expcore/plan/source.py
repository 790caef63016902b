"""Parses one file for the digest of its syntax tree, and for each way in which it leads to other files."""

import ast
import hashlib
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePosixPath
from typing import Any

NOTES = (".md", ".markdown", ".rst", ".ipynb")
SETTINGS = (".yaml", ".yml", ".json", ".toml", ".gin", ".cfg", ".ini")
"""The kinds of file that may name modules, as params.yaml does."""

_DOTTED = re.compile(r"[^\W\d]\w*(?:\.[^\W\d]\w*)+|[^\W\d]\w*(?=:[^\W\d])")
_FILE = re.compile(rf"[\w*?-]*(?:{'|'.join(map(re.escape, (*NOTES, '.py')))})\b")
_PATH = re.compile(r"(?=.{1,200}$)(?:[\w./@+-]+|\w[\w ./@+()-]*\.\w+)")
_IMPORTERS = {"import_module", "__import__"}
_RUNNERS = {
    "run_path",
    "run_module",
    "spec_from_file_location",
    "SourceFileLoader",
    "addsitedir",
    "load_module",
}
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}
_SOURCE_READERS = {"getsource", "getsourcelines", "findsource", "getcomments"}


@dataclass
class Source:
    """What one file contains, as far as it decides which files count for a run."""

    syntax: str
    """The digest of its syntax tree, without comments and docstrings."""
    documented: str
    """The digest of its syntax tree and its docstrings."""
    modules: list[str] = field(default_factory=list)
    """The modules that it imports or names. A relative one starts with dots, and a prefix ends with `*`."""
    files: list[str] = field(default_factory=list)
    """The names, or patterns, of the Python files and notes that its text spells out."""
    widenings: dict[str, str] = field(default_factory=dict)
    """Why more must count than its imports show, by what: `modules`, `all`, `docstrings` or `text`."""
    texts: list[str] = field(default_factory=list)
    """The strings in its code that could be paths."""
    variables: list[str] = field(default_factory=list)
    """The environment variables that its code reads."""

    def add_text(self, text: str) -> None:
        """Note the dotted names and the file names in a piece of text."""
        if "." in text or ":" in text:
            self.modules += _DOTTED.findall(text)
            self.files += _FILE.findall(text)


def read_source(path: str, content: bytes) -> Source:
    raw = content_digest(content)
    if PurePosixPath(path).suffix != ".py":
        source = Source(raw, raw)
        source.add_text(content.decode(errors="replace"))
        return source
    reader = _Reader()
    try:
        with warnings.catch_warnings(action="ignore"):
            syntax, documented = tree_digests(ast.parse(content), reader.visitors())
    except (SyntaxError, ValueError, RecursionError):
        return Source(raw, raw, widenings={"all": "is not Python that this version can read"})
    source = reader.source
    source.syntax, source.documented = documented if reader.reads_own_doc else syntax, documented
    if b"# type: (" in content:  # TorchScript reads these comments.
        source.syntax = source.documented = raw
    for names in (source.modules, source.files, source.texts, source.variables):
        names[:] = sorted(set(names))
    return source


class _Reader:
    """Fills in a `Source` from the nodes of a syntax tree."""

    def __init__(self) -> None:
        self.source, self.reads_own_doc = Source("", ""), False
        self._understood: set[ast.AST] = set()
        self._names_of_sys = {"sys"}

    def visitors(self) -> dict[type, Callable[[Any], None]]:
        return {
            ast.Import: self._import,
            ast.ImportFrom: self._import_from,
            ast.Call: self._call,
            ast.Name: self._name,
            ast.Attribute: self._attribute,
            ast.Subscript: self._subscript,
            ast.Constant: self._constant,
        }

    def _widen(self, how: str, why: str) -> None:
        self.source.widenings.setdefault(how, why)

    def _import(self, node: ast.Import) -> None:
        self.source.modules += [alias.name for alias in node.names]
        self._names_of_sys.update(
            alias.asname for alias in node.names if alias.name == "sys" and alias.asname
        )

    def _import_from(self, node: ast.ImportFrom) -> None:
        package = "." * node.level + (f"{node.module}." if node.module else "")
        self.source.modules += [package + alias.name for alias in node.names]
        for alias in node.names:
            if (node.module, alias.name) == ("sys", "path"):
                self._widen("all", "uses sys.path")
            elif alias.asname:
                self._use(alias.name)

    def _call(self, node: ast.Call) -> None:
        name = _last_name(node.func)
        if node.args and (name == "getenv" or _last_name(getattr(node.func, "value", None)) == "environ"):
            self._variable(node.args[0])
        if name not in _IMPORTERS or not node.args:
            return
        start, is_whole = _beginning(node.args[0])
        more = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
        if start.startswith(".") and more:
            package, is_whole_package = _beginning(more[0])
            if is_whole_package and package and not start.startswith(".."):
                start = package.removesuffix(".") + start
            elif not is_whole_package:
                return
        if not start or (name == "__import__" and more):
            return
        self._understood.add(node.func)
        self.source.modules.append(start if is_whole else f"{start}*")
        if not is_whole:
            self._widen("modules", f"imports {start}* by a name that it computes")

    def _name(self, node: ast.Name) -> None:
        if node.id == "__doc__":
            self.reads_own_doc = True
            self._widen("own docstrings", "reads its __doc__")
        elif node.id == "exec":
            self._widen("all", "calls exec")
        elif node not in self._understood:
            self._use(node.id)

    def _attribute(self, node: ast.Attribute) -> None:
        if node.attr in ("path", "meta_path") and _last_name(node.value) in self._names_of_sys:
            self._widen("all", f"uses sys.{node.attr}")
        elif node not in self._understood:
            self._use(node.attr)

    def _subscript(self, node: ast.Subscript) -> None:
        if _last_name(node.value) == "environ" and isinstance(node.ctx, ast.Load):
            self._variable(node.slice)

    def _variable(self, name: ast.expr) -> None:
        if isinstance(name, ast.Constant) and isinstance(name.value, str):
            self.source.variables.append(name.value)

    def _constant(self, node: ast.Constant) -> None:
        if type(node.value) is str:
            self.source.add_text(node.value)
            if _PATH.fullmatch(node.value):
                self.source.texts.append(node.value)
            if node.value == "__doc__":
                self._use(node.value)

    def _use(self, name: str) -> None:
        """Widen what counts if `name` is that of a function that runs code or reads source text."""
        if name in _IMPORTERS:
            self._widen("all", "imports by a name that it computes")
        elif name in _RUNNERS:
            self._widen("all", f"calls {name}")
        elif name in ("__doc__", "getdoc"):
            self._widen("docstrings", "reads a docstring")
        elif name in _SOURCE_READERS:
            self._widen("text", f"calls {name}")


def _last_name(node: ast.expr | None) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _beginning(node: ast.expr) -> tuple[str, bool]:
    """Return the text with which a module's name must begin, and whether that is all of it.

    `__package__` and `__name__` become a dot, which stands for the file's own package.
    """
    match node:
        case ast.Constant(value=str(text)):
            return text, True
        case (
            ast.Name(id="__package__" | "__name__")
            | ast.FormattedValue(value=ast.Name(id="__package__" | "__name__"))
        ):
            return ".", True
        case ast.BinOp(op=ast.Mod(), left=ast.Constant(value=str(text))):
            return text.partition("%")[0], False
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(text)), attr="format")):
            return text.partition("{")[0], False
        case ast.BinOp(op=ast.Add(), left=left, right=right):
            return _joined([left, right])
        case ast.JoinedStr(values=values):
            return _joined(values)
    return "", False


def _joined(parts: list[ast.expr]) -> tuple[str, bool]:
    text = ""
    for part in parts:
        start, is_whole = _beginning(part)
        text += start.removeprefix(".") if text == "." else start
        if not is_whole:
            return text, False
    return text, True


def tree_digests(tree: ast.AST, visitors: Mapping[type, Callable[[Any], None]]) -> tuple[str, str]:
    """Hash a syntax tree without and with its docstrings, alike under every Python and formatter.

    Each node also goes to the visitor of its type.
    """
    words: list[str] = []
    docstrings: list[str] = []
    add = words.append

    def visit(node: Any) -> None:
        kind: Any = type(node)
        if kind is ast.JoinedStr:
            node = _plain_fstring(node)
            kind = type(node)
        if kind in visitors:
            visitors[kind](node)
        if kind is ast.Name:
            add(node.id)
        elif kind is ast.Constant:
            add(f"={hex(node.value) if type(node.value) is int else ascii(node.value)}")
        else:
            name, fields = _fields(kind)
            add(name)
            for attribute in fields:
                # A field that a later Python adds is empty in older code, so an empty one leaves no trace.
                value = getattr(node, attribute, None)
                if type(value) is list:
                    if attribute == "body":
                        value = [line for line in value if not is_comment(line)]
                    if value:
                        add(f"[{attribute}")
                        for item in value:
                            visit(item) if isinstance(item, ast.AST) else add(f"'{item}")
                elif isinstance(value, ast.AST):
                    add(f".{attribute}")
                    visit(value)
                elif value is not None:
                    add(f".{attribute}'{value}")
            add(")")

    def is_comment(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(value=ast.Constant(value=str(text))):
                docstrings.append(f"{len(words)}{text!a}")
                return True
        return type(statement) is ast.Pass

    visit(tree)
    code = "\0".join(words)
    return content_digest(code.encode()), content_digest("\0".join([code, "", *docstrings]).encode())


def content_digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


@cache
def _fields(kind: type[ast.AST]) -> tuple[str, list[str]]:
    return f"({kind.__name__}", sorted(set(kind._fields) - _IGNORED_FIELDS)


def _plain_fstring(node: ast.JoinedStr) -> ast.expr:
    """Join an f-string's neighbouring texts and drop empty ones, since Python's versions differ in those."""
    parts: list[ast.expr] = []
    for part in node.values:
        if isinstance(part, ast.Constant) and parts and isinstance(last := parts[-1], ast.Constant):
            parts[-1] = ast.Constant(f"{last.value!s}{part.value!s}")
        elif not (isinstance(part, ast.Constant) and part.value == ""):
            parts.append(part)
    if all(isinstance(part, ast.Constant) for part in parts):
        return parts[0] if parts else ast.Constant("")
    return ast.JoinedStr(parts)
