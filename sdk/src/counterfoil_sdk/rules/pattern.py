"""One way in which a rule can match."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from counterfoil_sdk.rules.text import Text, View

CONTEXT = 72


@dataclass(frozen=True, eq=False)
class Pattern:
    """A regex, with what must hold around it. A group named `hit` is the part to redact.

    Most regexes begin with a literal and look behind only then: `re` finds a literal ten times faster.
    """

    rule: str
    regex: str
    # Every match holds one of these, in the text's sketch or its letters. Without one the regex is not even compiled.
    clues: tuple[str, ...]
    view: View = "plain"
    # What must, or must not, end where the match begins. Case is ignored.
    after: str = ""
    not_after: str = ""
    check: Callable[[str], bool] | None = None
    # For a regex that cannot begin with a literal: search only this far around each clue.
    reach: int = 0

    @property
    def clue_view(self) -> str:
        return "letters" if self.view == "letters" else "sketch"

    def spans(self, text: Text, clues: list[str], start: int = 0) -> Iterator[tuple[int, int]]:
        """Where the rule matches in this pattern's view of a text that holds these clues."""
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
        """What the ruleset's hash covers. Clues only save time, and so are left out."""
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
    """A literal that does not continue a word. The n of an escaped line break is no word."""
    return rf"{literal}(?:(?<![A-Za-z0-9]{literal})|(?<=\\[nrt]{literal}))"


def _windows(haystack: str, clues: list[str], reach: int) -> list[list[int]]:
    """The stretches around the clues, joined where they touch."""
    places = []
    for clue in clues:
        place = haystack.find(clue)
        while place >= 0:
            places.append(place)
            place = haystack.find(clue, place + len(clue))
    windows: list[list[int]] = []
    for place in sorted(places):
        if windows and place - reach <= windows[-1][1]:
            windows[-1][1] = place + reach
        else:
            windows.append([place - reach, place + reach])
    return windows
