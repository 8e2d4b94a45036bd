"""The forms of a text that patterns are matched against, each made once and only when needed."""

from typing import Literal

from counterfoil_sdk.rules.letters import letters_of

View = Literal["plain", "lower", "letters"]

# Word processors and models put these inside numbers.
TYPOGRAPHY = {"\u00a0": " ", "\u2009": " ", "\u202f": " ", "\u2010": "-", "\u2011": "-", "\u2012": "-"}
_SKETCH = bytes(range(256)).lower().translate(bytes.maketrans(b"123456789", b"000000000"))
_LETTERS = bytes(range(ord("a"), ord("z") + 1))


class Text(dict[str, str]):
    """A text by view.

    `plain` is the text, `lower` the same in lower-case ASCII, and `letters` its bare letters. Clues are looked for in
    `sketch`, which is `lower` with 0 for every digit, or in `signs`, which is the sketch without its letters.
    """

    def __init__(self, text: str) -> None:
        if not text.isascii():
            for fancy, plain in TYPOGRAPHY.items():
                text = text.replace(fancy, plain)
        self["plain"] = text

    def __missing__(self, view: str) -> str:
        if view == "letters":
            self[view] = letters_of(self["plain"])
        elif view == "signs":
            self[view] = self["sketch"].encode().translate(None, _LETTERS).decode()
        else:
            narrow = self["plain"].encode("ascii", "replace")
            self[view] = (narrow.lower() if view == "lower" else narrow.translate(_SKETCH)).decode()
        return self[view]
