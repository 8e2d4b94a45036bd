"""CSV whose text stays text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# Also after a semicolon, a tab or a line break, where a spreadsheet that expects another separator starts a cell.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def escape_formulas(text: str) -> str:
    """A spreadsheet shows what starts with an apostrophe as text."""
    if text[:1].isalnum() and ";" not in text and text.isprintable():
        return text
    return _FORMULA.sub("'", text)


def csv_lines(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
