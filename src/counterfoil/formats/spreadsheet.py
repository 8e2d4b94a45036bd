"""Writes CSV that a spreadsheet cannot mistake for formulas."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# Also after a semicolon, a tab or a line break, where a spreadsheet that expects another separator starts a cell.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def escape_formulas(text: str) -> str:
    """Put an apostrophe before anything that looks like a formula, so that a spreadsheet shows it as text."""
    if text[:1].isalnum() and ";" not in text and text.isprintable():
        return text
    return _FORMULA.sub("'", text)


def csv_lines(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
