"""Turns users' text into LaTeX that prints it."""

import re
import unicodedata

from expcore.util.text import printable

_SPECIAL = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After a line break, LaTeX would take these for its arguments.
    **{character: f"{{{character}}}" for character in "[]*"},
}


def escape_latex(text: str) -> str:
    """Escape `text` for any engine. Greek letters and mathematical signs become their commands."""
    characters = unicodedata.normalize("NFC", printable(text))
    escaped = "".join(_SPECIAL.get(character) or _symbol(character) for character in characters)
    return re.sub("-(?=-)", "-{}", escaped)


def _symbol(character: str) -> str:
    """Return the command for a character that pdflatex cannot read. It reads Latin letters itself."""
    if character < "\u0370":
        return character
    from pylatexenc.latexencode import get_builtin_uni2latex_dict

    command: str = get_builtin_uni2latex_dict().get(ord(character), character)
    if command.startswith((r"\acute", r"\Upsilon")):  # pylatexenc leaves these outside math mode.
        return rf"\ensuremath{{{command}}}"
    return command if character < "\u0400" or command.startswith(r"\ensuremath") else character
