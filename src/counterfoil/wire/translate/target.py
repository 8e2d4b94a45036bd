"""The model that a request is translated for."""

from dataclasses import dataclass

from counterfoil.profiles.models import SAFE_OUTPUT_LIMIT, ModelProfile
from counterfoil.wire.translate.notes import Notes


@dataclass(frozen=True, slots=True)
class Target:
    model: str  # as the provider names it
    profile: ModelProfile
    max_output_tokens: int | None = None
    takes_reasoning_effort: bool | None = None  # if the operator has said

    def fitted(self, limit: int, notes: Notes) -> int:
        """A provider refuses a limit above its model's own."""
        if self.max_output_tokens is None or limit <= self.max_output_tokens:
            return limit
        notes.changed(f"the output limit became the model's maximum, {self.max_output_tokens}")
        return self.max_output_tokens

    @property
    def usual_limit(self) -> int:
        """The output limit for a Messages provider, where the client states none."""
        return self.max_output_tokens or SAFE_OUTPUT_LIMIT

    @property
    def takes_effort(self) -> bool:
        return (
            self.profile.takes_reasoning_effort if self.takes_reasoning_effort is None else self.takes_reasoning_effort
        )
