"""What may differ between two requests that count as the same."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from counterfoil.errors import ConfigError
from counterfoil.wire.jsontext import JsonObject

IGNORED = "<ignored>"

# What Claude Code and Codex change from one run to the next by themselves.
_USUAL_FIELDS = (
    *("metadata.user_id", "prompt_cache_key", "client_metadata"),
    *("input.*.id", "input.*.internal_chat_message_metadata_passthrough"),
)
_USUAL_PATTERNS = (
    r"x-anthropic-billing-header:[^\n]*",
    r"Today's date is \d{4}[-/]\d\d[-/]\d\d",
    r"<current_date>[^<]{0,40}</current_date>",
    r"Chunk ID: [0-9a-f]{6}\n",
    r"Wall time:? \d{1,9}(?:\.\d{1,9})? seconds",
)


@dataclass(frozen=True)
class Volatile:
    fields: Sequence[Sequence[str]]
    patterns: Sequence[re.Pattern[str]]

    @classmethod
    def named(cls, fields: Sequence[str], patterns: Sequence[str], *, with_usual: bool) -> "Volatile":
        try:
            compiled = [re.compile(pattern) for pattern in (*_USUAL_PATTERNS * with_usual, *patterns)]
        except (re.error, OverflowError) as error:
            raise ConfigError(f"--ignore-pattern: is no regular expression: {error}") from None
        # As a miss names a field, such as messages[0].name, or with dots alone.
        paths = (re.findall(r"[^.\[\]]+", field) for field in (*_USUAL_FIELDS * with_usual, *fields))
        return cls([path for path in paths if path], compiled)

    def removed_from(self, request: JsonObject) -> JsonObject:
        """It changes `request`."""
        for path in self.fields:
            _drop(request, path)
        steady: JsonObject = self._blanked(request) if self.patterns else request
        return steady

    def _blanked(self, value: Any) -> Any:
        if isinstance(value, str):
            for pattern in self.patterns:
                value = pattern.sub(IGNORED, value)
        elif isinstance(value, dict):
            value = {name: self._blanked(each) for name, each in value.items()}
        elif isinstance(value, list):
            value = [self._blanked(each) for each in value]
        return value


def _drop(value: Any, path: Sequence[str]) -> None:
    step, *rest = path
    places = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for place in [place for place in places if step in ("*", str(place))]:
        if rest:
            _drop(value[place], rest)
        elif isinstance(value, dict):
            if place != "id" or value.keys() - {"id", "type"}:  # a reference is nothing but its id
                del value[place]
        else:
            value[place] = IGNORED
