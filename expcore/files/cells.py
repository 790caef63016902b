"""Text in CSV cells, kept from becoming a spreadsheet formula."""

_RISKY = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def guard(text: str) -> str:
    """`text` behind an apostrophe, if a spreadsheet might evaluate it. Not for numbers."""
    return "'" + text if text.startswith(_RISKY) or text.lstrip().startswith(_RISKY) else text


def unguard(cell: str) -> str:
    return cell.removeprefix("'")
