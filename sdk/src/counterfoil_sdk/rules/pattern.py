"""Matches regexes against text, behind a cheap substring filter.

The text is normalized first, so that spacing, case, accents and look-alikes cannot hide a phrase.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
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

CONTEXT = 72
# Characters from common to rare in prose. Any other is rarer still.
_COMMON = " etaoinsrhldcumfpgwyb.,vk0-'xjqz"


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


@dataclass(frozen=True, eq=False)
class Pattern:
    """A regex, with what must hold around it. A group named `hit` is the part to redact.

    Most regexes begin with a literal and look behind only then: `re` finds a literal ten times faster.
    """

    rule: str
    regex: str
    # Substrings, one of which every match contains (see `Text`). The regex is compiled only once a text has one.
    clues: tuple[str, ...]
    view: View = "plain"
    # Regexes that must, or must not, match just before the match. Case is ignored.
    after: str = ""
    not_after: str = ""
    check: Callable[[str], bool] | None = None
    # For a regex that cannot begin with a literal: search only this far around each clue.
    reach: int = 0

    @property
    def clue_view(self) -> str:
        return "letters" if self.view == "letters" else "sketch"

    def spans(self, text: Text, clues: list[str], start: int = 0) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each match, as positions in this pattern's view of the text."""
        for match in self._matches(text, clues, start):
            begin, end = match.span("hit" if "hit" in match.re.groupindex else 0)
            if self.check and not self.check(match.string[begin:end]):
                continue
            before = (match.string, max(0, match.start() - CONTEXT), match.start())
            if self.not_after and self._not_after.search(*before):
                continue
            if not self.after:
                yield begin, end
            elif lead := self._after.search(*before):
                yield (lead.start("hit") if "hit" in lead.re.groupindex else begin), end

    def definition(self) -> dict[str, object]:
        """Return what the ruleset's hash covers, including the name of `check`. Clues only affect speed."""
        return {
            "rule": self.rule,
            "regex": self.regex,
            "view": self.view,
            "after": self.after,
            "not_after": self.not_after,
            "reach": self.reach,
            "check": self.check and self.check.__name__,
        }

    def _matches(self, text: Text, clues: list[str], start: int) -> Iterator[re.Match[str]]:
        if not self.reach:
            return self._regex.finditer(text[self.view], start)
        windows = _windows(text[self.clue_view], clues, self.reach)
        return chain.from_iterable(
            self._regex.finditer(text[self.view], max(start, low), high) for low, high in windows
        )

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        # ASCII, since Chinese and Japanese put no space between a word and a number or key.
        return re.compile(self.regex, re.ASCII)

    @cached_property
    def _after(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{self.after})\Z", re.ASCII | re.IGNORECASE)

    @cached_property
    def _not_after(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{self.not_after})\Z", re.ASCII | re.IGNORECASE)


def word(literal: str) -> str:
    """Return a regex for a literal at the start of a word. The n of an escaped line break is not part of a word."""
    return rf"{literal}(?:(?<![A-Za-z0-9]{literal})|(?<=\\[nrt]{literal}))"


def _windows(haystack: str, clues: list[str], reach: int) -> list[list[int]]:
    """Return the ranges around the clues, merged where they touch."""
    positions = []
    for clue in clues:
        position = haystack.find(clue)
        while position >= 0:
            positions.append(position)
            position = haystack.find(clue, position + len(clue))
    windows: list[list[int]] = []
    for position in sorted(positions):
        if windows and position - reach <= windows[-1][1]:
            windows[-1][1] = position + reach
        else:
            windows.append([position - reach, position + reach])
    return windows


class RuleGroup:
    """Patterns that are enabled together. `signal` is what a match adds to `pii_signals`."""

    def __init__(self, patterns: tuple[Pattern, ...], signal: str | None = None) -> None:
        self.patterns = patterns
        self.signal = signal

    def rules_in(self, text: Text, start: int = 0) -> set[str]:
        """Return the names of the rules that match."""
        candidates = self._candidates(text).items()
        return {pattern.rule for pattern, clues in candidates if any(pattern.spans(text, clues, start))}

    def spans(self, text: Text) -> Iterator[tuple[int, int, str]]:
        """Yield each match's start and end in the original text, and its rule."""
        origin: list[int] = []
        for pattern, clues in self._candidates(text).items():
            for begin, end in pattern.spans(text, clues):
                if pattern.view == "letters":
                    origin = origin or origins(text["plain"])
                    begin, end = origin[begin], origin[end - 1] + 1
                yield begin, end, pattern.rule

    def _candidates(self, text: Text) -> dict[Pattern, list[str]]:
        """Return the patterns that could match, each with its clues that occur in the text."""
        found: dict[Pattern, list[str]] = {}
        for (view, rarest), clues in self._clues.items():
            # Looking for one character is dozens of times faster than looking for several.
            if rarest in (haystack := text[view]):
                for clue, patterns in clues.items():
                    if clue in haystack:
                        for pattern in patterns:
                            found.setdefault(pattern, []).append(clue)
        return found

    @cached_property
    def _clues(self) -> dict[tuple[str, str], dict[str, list[Pattern]]]:
        index: dict[tuple[str, str], dict[str, list[Pattern]]] = {}
        for pattern in self.patterns:
            for clue in pattern.clues:
                view = "signs" if "0" in clue and not clue.islower() else pattern.clue_view
                rarest = max(clue, key=lambda each: _COMMON.index(each) if each in _COMMON else ord(each) + 100)
                index.setdefault((view, rarest), {}).setdefault(clue, []).append(pattern)
        return index
