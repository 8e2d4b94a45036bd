"""The forms of a text that patterns are matched against, each made once and only when needed."""

from typing import Literal

from counterfoil_sdk.rules.letters import letters_of

View = Literal["plain", "lower", "letters"]

# Word processors and models put these inside numbers.
TYPOGRAPHY = {"\u00a0": " ", "\u2009": " ", "\u202f": " ", "\u2010": "-", "\u2011": "-", "\u2012": "-"}
_LOWER = bytes(range(256)).lower()
_SKETCH = _LOWER.translate(bytes.maketrans(b"123456789", b"000000000"))


class Text(dict[str, str]):
    """`plain` is the text. `lower` is lower-case ASCII of the same length, and `sketch` has 0 for each digit of that."""

    def __init__(self, text: str) -> None:
        if not text.isascii():
            for fancy, plain in TYPOGRAPHY.items():
                text = text.replace(fancy, plain)
        self["plain"] = text

    def __missing__(self, view: str) -> str:
        if view == "letters":
            self[view] = letters_of(self["plain"])
        else:
            table = _SKETCH if view == "sketch" else _LOWER
            self[view] = self["plain"].encode("ascii", "replace").translate(table).decode()
        return self[view]
