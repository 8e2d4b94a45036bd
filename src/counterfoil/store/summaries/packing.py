"""Packs the values that a column has in a block as text, and tells from that which records match."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_AS_DIGITS = bytes.maketrans(b"\0\1", b"01")


class Packed(NamedTuple):
    """One column of a block. Without `indexes`, there is a line for each record."""

    lines: str
    indexes: str  # a character for each record, whose code is the number of its line, counted from 1

    @classmethod
    def of(cls, values: Sequence[str]) -> "Packed":
        distinct = dict.fromkeys(values)
        if 2 * len(distinct) > len(values):
            return cls("\n".join(map(one_line, values)), "")
        codes = {value: chr(number) for number, value in enumerate(distinct, 1)}
        return cls("\n".join(map(one_line, distinct)), "".join([codes[value] for value in values]))

    def records(self, matching_lines: Iterable[bool]) -> int:
        """Return a bit for each record, which is set if its line matches."""
        digits = bytes(matching_lines).translate(_AS_DIGITS)
        if self.indexes and b"0" not in digits:
            return (1 << len(self.indexes)) - 1
        return int(self.indexes.translate(b"0" + digits) if self.indexes else digits, 2)


def one_line(text: str) -> str:
    return text.replace("\n", "\t")
