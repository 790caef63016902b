"""Matches names and categories that programs spell differently. A model card includes this file."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal


def key(name: str) -> str:
    """Normalise a name, so that letter case and spacing do not matter."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def canonical(text: str) -> str:
    """Return the spelling under which a category is stored."""
    # Spreadsheets write TRUE, pandas True, and Arrow true.
    if text.lower() in ("true", "false"):
        return text.lower()
    return " ".join(unicodedata.normalize("NFC", text).split())


def loose_form(text: str) -> str:
    """Give one spelling to 7, 007 and 7.0, to true and 1, and to a date with and without its midnight."""
    text = re.sub(r"(?<=\d)[ t]00:00:00(\.0+)?$", "", key(text))
    text = {"true": "1", "false": "0"}.get(text, text)
    # 1.000 and 1,000 have two readings.
    if re.fullmatch(r"[-+]?(?![1-9]\d{0,2}[.,]\d{3}$)\d{1,25}([.,]\d+)?(e[-+]\d\d?)?", text):
        return str(Decimal(text.replace(",", ".")).normalize() + 0)
    return text


def category_finder(known: Sequence[str]) -> Callable[[str], int]:
    """Return a function that gives a category's index, or that of the only loose match, or -1."""
    exact = {name: index for index, name in enumerate(known)}
    loose: dict[str, int] = {}
    for index, name in enumerate(map(loose_form, known)):
        loose[name] = -1 if name in loose else index
    return lambda name: exact[name] if name in exact else loose.get(loose_form(name), -1)
