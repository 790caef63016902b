r"""Finds each `\result`, `\param` and `\claim` that a paper uses, through its inputs and its own macros.

This is no TeX, and need not be: LaTeX looks each value up by the arguments that it really sees, so a use that
is missed here stops the build, and can never print another's value.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from expcore.commands.paper.tokens import Token, TokenStack, joined, tokenize
from expcore.errors import UserError

VALUES = "expcore.tex"
ARGUMENTS = {"result": 2, "param": 2, "claim": 4}
"""Each kind of request, with its number of arguments."""
VERDICTS = ("better", "worse")
_COMMANDS = {f"\\{prefix}{kind}": kind for kind in ARGUMENTS for prefix in ("", "expcore")}
_INPUTS = {r"\input", r"\include", r"\subfile", r"\subfileinclude", r"\InputIfFileExists"}
_IMPORTS = {r"\import", r"\subimport", r"\inputfrom", r"\subinputfrom", r"\includefrom", r"\subincludefrom"}
_PACKAGES = {r"\usepackage", r"\RequirePackage"}
_DEFINERS = re.compile(
    r"\\(?:(?P<latex>(?:new|renew|provide)command|DeclareRobustCommand|(?:re)?newenvironment)"
    r"|(?P<xparse>(?:New|Renew|Provide|Declare)(?:Expandable)?DocumentCommand)|(?P<tex>[gex]?def))"
)


@dataclass(frozen=True)
class PaperRequest:
    """One use of a command. Its options and arguments are as LaTeX will see them, escapes included."""

    kind: str
    options: str
    arguments: tuple[str, ...]
    where: str = field(compare=False)

    def __str__(self) -> str:
        options = f"[{self.options}]" if self.options else ""
        return f"\\{self.kind}{options}" + "".join(f"{{{argument}}}" for argument in self.arguments)


@dataclass
class Manuscript:
    requests: list[PaperRequest] = field(default_factory=list)
    commands: set[str] = field(default_factory=set)
    r"""The spellings that the paper uses, such as `\claim` or `\expcoreclaim`."""
    taken: set[str] = field(default_factory=set)
    """The kinds whose short command the paper defines as something of its own."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Macro:
    defaults: Sequence[list[Token] | None]
    """For each parameter, its default if it is optional."""
    body: Sequence[Token]
    was_always_empty: bool = False


def read_paper(root: Path, files: Sequence[Path]) -> Manuscript:
    """Read the main files of one folder. `root` is the project's, from which places are named."""
    paper = Manuscript()
    for file in files:
        reader, count = _TexReader(root, file.parent, paper), len(paper.requests)
        reader.read(file)
        if len(paper.requests) > count and not reader.inputs_values:
            paper.notes.append(rf"{file.name} needs \input{{expcore}} in its preamble.")
    paper.notes += [
        rf"The paper defines its own \{kind}, so expcore's is \expcore{kind}." for kind in sorted(paper.taken)
    ]
    return paper


class _TexReader:
    """Follows one main file, and keeps the macros that it has defined so far."""

    def __init__(self, root: Path, folder: Path, paper: Manuscript) -> None:
        self._root, self._folder, self._paper = root, folder, paper
        self._macros: dict[str, _Macro] = {}
        self._hidden = {"comment"}
        self._open: list[Path] = []
        self.inputs_values = False

    def read(self, path: Path) -> None:
        if path.resolve() in self._open:
            return
        name = Path(os.path.relpath(path, self._root)).as_posix()
        try:
            source = path.read_text("utf-8-sig", "replace")
        except OSError as error:
            raise UserError(f"Cannot read {name}: {error.strerror}.") from None
        self._open.append(path.resolve())
        stack = TokenStack(tokenize(source, name))
        for token in stack:
            if token.text == r"\endinput" or (
                token.text == r"\end" and joined(stack.argument()) == "document"
            ):
                if stack.branch_end() is None:  # Under a condition, the rest may be read after all.
                    break
            elif token.text.startswith("\\"):
                self._command(token, stack)
        self._open.pop()

    def _command(self, token: Token, stack: TokenStack) -> None:
        text = token.text
        if definer := _DEFINERS.fullmatch(text):
            self._define(text, str(definer.lastgroup), stack)
        elif text == r"\let":
            self._let(stack)
        elif text == r"\newtheorem":
            stack.skip("*")
            self._set(f"\\{joined(stack.argument())}", _Macro([], []))
        elif text == r"\excludecomment":
            self._hidden.add(joined(stack.argument()))
        elif text in (r"\string", r"\ifdefined", r"\newif"):
            stack.argument()
        elif text == r"\iffalse" or (text == r"\if" and stack.peek() == "0"):
            stack.skip_branch()
        elif text == r"\begin":
            self._begin(token, stack)
        elif text == r"\IfFileExists":
            if _is_values(self._text(stack.argument())):
                stack.keep_first_of_two()
        elif text in _INPUTS | _IMPORTS:
            self._input(token, stack)
        elif text in _PACKAGES:
            stack.optional()
            for name in self._text(stack.argument()).split(","):
                if path := self._find(f"{name.strip()}.sty"):
                    self.read(path)
        elif text in self._macros:
            if text == r"\claim" and not self._matters(text, set()):
                self._refuse_unchecked_claim(token, stack)
            self._expand(token, stack)
        elif text in _COMMANDS and stack.peek() in ("{", "[", *self._macros):
            kind, options = _COMMANDS[text], self._text(stack.optional() or [])
            arguments = tuple(self._text(stack.argument()) for _ in range(ARGUMENTS[kind]))
            self._paper.requests.append(PaperRequest(kind, options, arguments, token.where))
            self._paper.commands.add(text)

    def _refuse_unchecked_claim(self, token: Token, stack: TokenStack) -> None:
        r"""Stop if the paper's own `\claim` is given expcore's arguments, since nothing would test them."""
        if stack.peek_argument(2) in VERDICTS:
            raise UserError(
                rf"{token.where}: this claim would not be tested, since the paper defines its own \claim. "
                r"Write \expcoreclaim in its place."
            )

    def _define(self, definer: str, syntax: str, stack: TokenStack) -> None:
        stack.skip("*")
        name = "\\" + joined(stack.argument()).removeprefix("\\")
        defaults: list[list[Token] | None] = []
        if syntax == "latex":
            count, default = joined(stack.optional() or []), stack.optional()
            defaults = [None if index else default for index in range(int(count) if count.isdecimal() else 0)]
        elif syntax == "xparse":
            for part in (parts := TokenStack(stack.argument())):
                for letter in filter(str.isalpha, part.text):
                    defaults.append(parts.argument() if letter == "O" else [] if letter == "o" else None)
        else:
            while stack.peek() not in ("{", "}", ""):
                defaults += [None] * joined(stack.argument()).startswith("#")
        body = stack.argument()
        if not (definer.lower().startswith(r"\provide") and (name in self._macros or name in _COMMANDS)):
            earlier = self._macros.get(name)
            was_empty = earlier.was_always_empty if earlier else "renew" not in definer.lower()
            self._set(name, _Macro(defaults, body, was_empty and not joined(body)))

    def _let(self, stack: TokenStack) -> None:
        name = joined(stack.argument())
        stack.skip("=")
        other = stack.argument()
        if joined(other) in (r"\relax", r"\undefined", r"\@undefined"):
            self._macros.pop(name, None)
            self._paper.taken.discard(name[1:])
        else:
            self._set(name, self._macros.get(joined(other)) or _Macro([], other))

    def _set(self, name: str, macro: _Macro) -> None:
        self._macros[name] = macro
        if name[1:] in ARGUMENTS:
            self._paper.taken.add(name[1:])

    def _begin(self, token: Token, stack: TokenStack) -> None:
        name = joined(stack.argument())
        if name in self._hidden:
            any(later.text == r"\end" and joined(stack.argument()) == name for later in stack)
        elif f"\\{name}" in self._macros:
            self._expand(token._replace(text=f"\\{name}"), stack)

    def _input(self, token: Token, stack: TokenStack) -> None:
        stack.skip("*")
        parts = [self._text(stack.argument()).strip('"') for _ in range(1 + (token.text in _IMPORTS))]
        name = Path(*parts).as_posix()
        if _is_values(name):
            self.inputs_values = True
            if token.text == r"\InputIfFileExists":
                stack.keep_first_of_two()
        elif path := self._find(f"{name}.tex") or self._find(name):
            self.read(path)
        elif token.text != r"\InputIfFileExists" and self._open[-1].suffix != ".sty":
            self._paper.notes.append(
                f"{token.where}: {name} was not read, since it is not in the paper's folder."
            )

    def _find(self, name: str) -> Path | None:
        """Look beside the main file, beside the file that asks, and then in the project's folder."""
        paths = (folder / name for folder in (self._folder, self._open[-1].parent, self._root))
        return next(filter(os.path.isfile, paths), None)  # Path.is_file raises if a name is too long.

    def _expand(self, token: Token, stack: TokenStack) -> None:
        """Expand a macro if it leads to a request or an input, or if it serves to drop its arguments."""
        macro = self._macros[token.text]
        if token.text not in token.within and (macro.was_always_empty or self._matters(token.text, set())):
            stack.put_back(_expansion(token, macro, stack))

    def _matters(self, name: str, seen: set[str]) -> bool:
        if name not in self._macros:
            return name in _COMMANDS or name in _INPUTS or name in _IMPORTS
        seen.add(name)
        return any(
            part.text not in seen and self._matters(part.text, seen) for part in self._macros[name].body
        )

    def _text(self, tokens: list[Token]) -> str:
        """Return an argument's text, with the paper's macros expanded and each run of spaces as one."""
        stack, expanded = TokenStack(tokens), []
        for token in stack:
            if token.text in self._macros and token.text not in token.within:
                stack.put_back(_expansion(token, self._macros[token.text], stack))
            else:
                expanded.append(token)
        return " ".join(joined(expanded).split())


def _is_values(name: str) -> bool:
    return Path(name).name in (VALUES, Path(VALUES).stem)


def _expansion(use: Token, macro: _Macro, stack: TokenStack) -> list[Token]:
    """Take a macro's arguments off the stack, and return its body with them filled in."""
    arguments = {}
    for number, default in enumerate(macro.defaults, 1):
        given = stack.argument() if default is None else stack.optional()
        arguments[f"#{number}"] = (default or []) if given is None else given
    within, expansion = use.within | {use.text}, []
    for part in macro.body:
        # A definition inside the body has doubled the # of its own parameters.
        expansion += arguments.get(part.text, [Token(part.text.replace("##", "#"), use.where, within)])
    return expansion
