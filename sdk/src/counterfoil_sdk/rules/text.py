"""Normalizes text for matching, so that spacing, case, accents and look-alikes cannot hide a phrase."""

import re
import unicodedata
from functools import lru_cache
from typing import Literal

View = Literal["plain", "lower", "letters"]

# Word processors and models put these inside numbers.
TYPOGRAPHY = {"\u00a0": " ", "\u2009": " ", "\u202f": " ", "\u2010": "-", "\u2011": "-", "\u2012": "-"}
_SKETCH = bytes(range(256)).lower().translate(bytes.maketrans(b"123456789", b"000000000"))
_LETTERS = bytes(range(ord("a"), ord("z") + 1))
# Each letter and its look-alikes: digits, signs, Cyrillic and Greek.
LOOK_ALIKES = {
    "a": "4@\u0430\u03b1",
    "c": "\u0441",
    "e": "3\u0435\u03b5",
    "i": "1l\u0131\u0456\u03b9",
    "o": "0\u043e\u03bf",
    "p": "\u0440\u03c1",
    "s": "5$\u0455",
    "t": "7\u0442\u03c4",
    "u": "\u03c5",
    "v": "\u03bd",
    "x": "\u0445",
    "y": "\u0443",
}
_STANDS_FOR = {other: letter for letter, others in LOOK_ALIKES.items() for other in others}
# Unicode has an invisible copy of ASCII here, which models can read.
_TAGS = range(0xE0000, 0xE0080)


class Text(dict[str, str]):
    """The normalized views of one text, each computed on first use.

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
            self[view] = fold_text(self["plain"])
        elif view == "signs":
            self[view] = self["sketch"].encode().translate(None, _LETTERS).decode()
        else:
            narrow = self["plain"].encode("ascii", "replace")
            self[view] = (narrow.lower() if view == "lower" else narrow.translate(_SKETCH)).decode()
        return self[view]


@lru_cache(maxsize=8192)
def fold(character: str) -> str:
    """Return the letters that one character stands for: usually one or none."""
    if ord(character) in _TAGS:
        character = chr(ord(character) - _TAGS.start)
    parts = (_STANDS_FOR.get(part, part) for part in unicodedata.normalize("NFKD", character).casefold())
    return "".join(filter(str.isalpha, parts))


_ASCII_FOLDED = bytes(ord(fold(chr(code)) or " ") for code in range(128)) + bytes(range(128, 256))
_ASCII_DROPPED = bytes(code for code in range(128) if not fold(chr(code)))


def fold_text(text: str) -> str:
    """Fold every character. ASCII goes through one table, which is many times faster."""
    folded = text.encode(errors="ignore").translate(_ASCII_FOLDED, _ASCII_DROPPED).decode()
    if folded.isascii():
        return folded
    return re.sub(r"[^\0-\x7f][^\0-\x7f]*", lambda run: "".join(map(fold, run[0])), folded)


def origins(text: str) -> list[int]:
    """Return the position in `text` of each letter of `fold_text(text)`."""
    return [index for index, character in enumerate(text) for _ in fold(character)]


def phrase(regex: str) -> str:
    """Turn a regex written in ordinary words into one for bare letters."""
    return "".join(fold(each) if each.isalpha() or each in " '" else each for each in regex)
