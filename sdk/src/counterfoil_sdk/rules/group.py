"""A family of rules, matched together behind a cheap filter."""

from collections.abc import Iterator
from functools import cached_property

from counterfoil_sdk.rules.letters import origins
from counterfoil_sdk.rules.pattern import Pattern
from counterfoil_sdk.rules.text import Text

# From common to rare in prose. What is not here is rarer still.
_COMMON = " etaoinsrhldcumfpgwyb.,vk0-'xjqz"


class RuleGroup:
    """Patterns that are switched on together. `signal` is what a match adds to `pii_signals`."""

    def __init__(self, patterns: tuple[Pattern, ...], signal: str | None = None) -> None:
        self.patterns = patterns
        self.signal = signal

    def rules_in(self, text: Text, start: int = 0) -> set[str]:
        """The names of the rules that match."""
        candidates = self._candidates(text).items()
        return {pattern.rule for pattern, clues in candidates if any(pattern.spans(text, clues, start))}

    def spans(self, text: Text) -> Iterator[tuple[int, int, str]]:
        """Where in the text itself each match begins and ends, and its rule."""
        origin: list[int] = []
        for pattern, clues in self._candidates(text).items():
            for begin, end in pattern.spans(text, clues):
                if pattern.view == "letters":
                    origin = origin or origins(text["plain"])
                    begin, end = origin[begin], origin[end - 1] + 1
                yield begin, end, pattern.rule

    def _candidates(self, text: Text) -> dict[Pattern, list[str]]:
        """The patterns that could match, each with those of its clues that the text may hold."""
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
