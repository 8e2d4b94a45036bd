"""The model that a request is translated for, and what its name tells of it."""

import re
from dataclasses import dataclass

from counterfoil.wire.translate.notes import Notes

_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?")
_OPENAI_WITHOUT_REASONING = re.compile(r"gpt-[34]|-chat")


@dataclass(frozen=True, slots=True)
class Target:
    model: str  # as the provider names it
    known_as: str  # the same, or the well-known model behind a deployment's name
    is_openai: bool
    usual_limit: int  # for a Messages provider, where the client states none
    max_output_tokens: int | None = None
    takes_reasoning_effort: bool | None = None  # if the operator has said

    def fitted(self, limit: int, notes: Notes) -> int:
        """A provider refuses a limit above its model's own."""
        if self.max_output_tokens is None or limit <= self.max_output_tokens:
            return limit
        notes.changed(f"the output limit became the model's maximum, {self.max_output_tokens}")
        return self.max_output_tokens

    @property
    def is_claude(self) -> bool:
        return "claude" in self.known_as.lower()

    @property
    def takes_effort(self) -> bool:
        if self.takes_reasoning_effort is not None:
            return self.takes_reasoning_effort
        return not (self.is_openai and _OPENAI_WITHOUT_REASONING.search(self.known_as))

    @property
    def thinks_adaptively(self) -> bool:
        return self._claude_version() >= (4, 6)

    @property
    def takes_sampling(self) -> bool:
        return self._claude_version() < (4, 7)

    def _claude_version(self) -> tuple[int, int]:
        found = _CLAUDE_VERSION.search(self.known_as.lower())
        return (int(found[1]), int(found[2] or 0)) if found else (0, 0)
