"""Formats numbers, durations, tables and users' text, for a terminal or for Markdown."""

import json
import math
import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

ABSENT = "n/a"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
# An underscore inside a word is no emphasis, and escaping it would make the source hard to read.
_MARKUP = re.compile(r"[\\`*|~$@#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|:(?=//)|(?<=www)\.")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align_right: bool = False  # applies in a terminal, to every column but the first
    optional: Sequence[str] = ()
    """The columns to leave out, in this order, to fit a terminal. After them, the widest cells wrap."""


@dataclass(frozen=True)
class Heading:
    text: str


Block = Heading | Table | str
"""A part of a document. A string is a paragraph."""


def number(value: float | None, sign: str = "", digits: int = 4) -> str:
    if value is None:
        return ABSENT
    if 10 ** (digits - 1) <= abs(value) < 1e9:
        return f"{value:{sign}.1f}"
    return f"{value:{sign}#.{digits}g}" if value else "0"


def interval(bounds: tuple[float, float] | None, sign: str = "") -> str:
    return ABSENT if bounds is None else f"[{number(bounds[0], sign)}, {number(bounds[1], sign)}]"


def setting(value: Any) -> str:
    """Show a param's value: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def brief(value: Any) -> str:
    """Show a setting, with a float cut to four digits."""
    return f"{value:.4g}" if isinstance(value, float) else setting(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def seed_list(seeds: Iterable[int]) -> str:
    shown = [str(seed) for seed in seeds]
    return f"seed{'' if len(shown) == 1 else 's'} {', '.join(shown)}"


def printable(text: str) -> str:
    """Escape line breaks, and every character that a terminal would obey or XML would refuse."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_markdown(text: str) -> str:
    escaped = _MARKUP.sub(lambda match: "\\" + match[0], printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(_text(block) for block in blocks)


def as_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(_markdown(block) for block in blocks)


def _text(block: Block) -> str:
    if isinstance(block, Table):
        rows = [[printable(cell) for cell in row] for row in (block.header, *block.rows)]
        if block.optional:
            rows = _fitted(rows, block.optional, shutil.get_terminal_size((120, 0)).columns)
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        pad = str.rjust if block.align_right else str.ljust
        lines = ("  ".join([name.ljust(first), *map(pad, cells, widths)]) for name, *cells in rows)
        return "\n".join(line.rstrip() for line in lines)
    return printable(block.text if isinstance(block, Heading) else block)


def _fitted(rows: list[list[str]], optional: Sequence[str], room: int) -> list[list[str]]:
    """Fit the rows into `room` characters: drop `optional` columns, and then wrap the widest cells."""
    widths = {place: max(len(row[place]) for row in rows) for place in range(len(rows[0]))}

    def excess() -> int:
        return sum(widths.values()) + 2 * (len(widths) - 1) - room

    for name in optional:
        if excess() > 0 and name in rows[0]:
            del widths[rows[0].index(name)]
    # A word is never broken, so that a name can still be copied.
    least = {place: max(len(word) for row in rows for word in row[place].split(" ")) for place in widths}
    while excess() > 0 and (wide := [place for place in widths if widths[place] > least[place]]):
        widths[max(wide, key=widths.__getitem__)] -= 1
    lines = []
    for row in rows:
        cells = [textwrap.wrap(row[place], max(widths[place], 1), break_on_hyphens=False) for place in widths]
        lines += [list(line) for line in zip_longest(*cells, fillvalue="")]
    return lines


def _markdown(block: Block) -> str:
    if isinstance(block, Table):
        rows = (block.header, ["---"] * len(block.header), *block.rows)
        return "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
    return f"## {escape_markdown(block.text)}" if isinstance(block, Heading) else escape_markdown(block)


def format_duration(seconds: float) -> str:
    """Return text such as "12ms", "4.2s", "3m 07s" or "2d 03h 00m 15s", or "?" if not finite."""
    if not math.isfinite(seconds):
        return "?"
    if seconds < 0:
        return "-" + format_duration(-seconds)
    # Each comparison rounds first, so that 59.97 seconds never reads "60.0s".
    if 0 < round(seconds * 1000) < 1000:
        return f"{seconds * 1000:.0f}ms"
    if 0 < seconds < 0.001:
        return f"{seconds * 1000:.3f}ms"
    if round(seconds, 1) < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h {minutes:02}m {rest:02}s"
    return f"{hours}h {minutes:02}m {rest:02}s" if hours else f"{minutes}m {rest:02}s"


_RISKY = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def guard(text: str) -> str:
    """Put an apostrophe before `text` if a spreadsheet might evaluate it. Do not pass numbers."""
    return "'" + text if text.startswith(_RISKY) or text.lstrip().startswith(_RISKY) else text


def unguard(cell: str) -> str:
    return cell.removeprefix("'")
