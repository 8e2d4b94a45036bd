"""Matches regexes against text, behind a cheap substring filter."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from counterfoil_sdk.rules.text import Text, View, origins

CONTEXT = 72
# Characters from common to rare in prose. Any other is rarer still.
_COMMON = " etaoinsrhldcumfpgwyb.,vk0-'xjqz"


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
