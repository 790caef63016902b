"""Splits LaTeX into tokens, and takes arguments and conditionals off a stack of them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_VERBATIM = r"(?:[BL]?[vV]erbatim|lstlisting|minted|comment|filecontents)\*?"
_TOKEN = re.compile(
    rf"""
    (?P<skipped>
        %[^\n]*\n?[ \t]*
      | \\begin\s*\{{(?P<environment>{_VERBATIM})\}}.*?\\end\s*\{{(?P=environment)\}}
      | \\(?:verb\*?|lstinline(?:\[[^\]\n]*\])?|mintinline\{{\w+\}})
        (?P<mark>[^A-Za-z\s{{\[])[^\n]*?(?P=mark)
      | \\(?:url|href|lstinline(?:\[[^\]\n]*\])?|mintinline\{{\w+\}})\{{(?:[^{{}}\n]|\{{[^{{}}\n]*\}})*\}}
    )
    | \\[A-Za-z@]+ | \\. | \#+[1-9] | \s+ | [^\\%{{}}\[\]\#\s]+ | .
    """,
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    """A command, a bracket, a macro's parameter, or a run of text or of spaces."""

    text: str
    where: str
    """The file and the line, as in `main.tex:12`."""
    within: frozenset[str] = frozenset()
    """The macros whose expansion gave this token."""


def tokenize(source: str, name: str) -> Iterator[Token]:
    """Yield the tokens of the file `name`, without its comments and its verbatim text."""
    line = 1
    for match in _TOKEN.finditer(source):
        if not match["skipped"]:
            yield Token(match[0], f"{name}:{line}")
        line += match[0].count("\n")


def joined(tokens: Iterable[Token]) -> str:
    return "".join(token.text for token in tokens).strip()


class TokenStack:
    """The tokens that are still to be read. A macro's expansion is put back in front."""

    def __init__(self, tokens: Iterable[Token]) -> None:
        self._tokens = list(tokens)[::-1]

    def __iter__(self) -> Iterator[Token]:
        while self._tokens:
            yield self._tokens.pop()

    def put_back(self, tokens: list[Token]) -> None:
        self._tokens += reversed(tokens)

    def peek(self) -> str:
        """Drop any spaces, and return the next token's text, which is empty at the end."""
        while self._tokens and self._tokens[-1].text.isspace():
            self._tokens.pop()
        return self._tokens[-1].text if self._tokens else ""

    def skip(self, text: str) -> None:
        if self.peek() == text:
            self._tokens.pop()

    def argument(self) -> list[Token]:
        """Take a group without its braces, or else one token."""
        if self.peek() in ("", "}"):
            return []
        first = self._tokens.pop()
        return self._until("}") if first.text == "{" else [first]

    def peek_argument(self, number: int) -> str:
        """Return the text of the `number`th group that follows, or nothing if there are fewer. Take none."""
        ahead, text = TokenStack(reversed(self._tokens)), ""
        for _ in range(number):
            text = joined(ahead.argument()) if ahead.peek() == "{" else ""
        return text

    def keep_first_of_two(self) -> None:
        """Drop the second of the next two arguments, as a condition that is true does."""
        first, _ = self.argument(), self.argument()
        self.put_back(first)

    def optional(self) -> list[Token] | None:
        """Take an argument in square brackets, if one follows."""
        if self.peek() != "[":
            return None
        self._tokens.pop()
        return self._until("]")

    def _until(self, closing: str) -> list[Token]:
        taken, depth = list[Token](), 0
        for token in self:
            if token.text == closing and depth == 0:
                return taken
            depth += (token.text == "{") - (token.text == "}")
            taken.append(token)
        self.put_back(taken)  # It never closes, which must not hide the rest of the file.
        return []

    def branch_end(self) -> int | None:
        r"""Return the position of the `\else` or `\fi` that ends the open conditional, if one is open."""
        depth = 0
        for index in reversed(range(len(self._tokens))):
            text = self._tokens[index].text
            if depth == 0 and text in (r"\else", r"\fi"):
                return index
            # \iff is a sign, and the likes of \ifthenelse{..} have no \fi.
            has_group = index > 0 and self._tokens[index - 1].text == "{"
            depth += (text.startswith(r"\if") and text != r"\iff" and not has_group) - (text == r"\fi")
        return None

    def skip_branch(self) -> None:
        if (end := self.branch_end()) is not None:
            del self._tokens[end:]
