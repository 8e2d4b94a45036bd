"""The model that a request is translated for, and what its name tells of it."""

import re
from dataclasses import dataclass

_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?")
_OPENAI_WITHOUT_REASONING = re.compile(r"gpt-[34]|-chat")


@dataclass(frozen=True, slots=True)
class Target:
    model: str
    max_output_tokens: int
    is_openai: bool

    @property
    def is_claude(self) -> bool:
        return "claude" in self.model.lower()

    @property
    def takes_effort(self) -> bool:
        return not (self.is_openai and _OPENAI_WITHOUT_REASONING.search(self.model))

    @property
    def thinks_adaptively(self) -> bool:
        return self._claude_version() >= (4, 6)

    @property
    def takes_sampling(self) -> bool:
        return self._claude_version() < (4, 7)

    def _claude_version(self) -> tuple[int, int]:
        found = _CLAUDE_VERSION.search(self.model.lower())
        return (int(found[1]), int(found[2] or 0)) if found else (0, 0)
