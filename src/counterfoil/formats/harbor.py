"""Reads the result.json that Harbor writes for each trial."""

from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from counterfoil.core.clock import to_us

_PHASES = ("environment_setup", "agent_setup", "agent_execution", "verifier")
_MAX_RESULT_BYTES = 32 << 20


class TrialFailure(Struct):
    """The exception that ended a trial. Its message may quote the instruction or the agent's output."""

    exception_type: str
    exception_message: str


class _Span(Struct):
    started_at: datetime | None = None
    finished_at: datetime | None = None


class _VerifierResult(Struct):
    rewards: dict[str, float] | None = None


class TrialResult(Struct):
    """The result of a trial, or of one of its steps, under Harbor's field names."""

    exception_info: TrialFailure | None = None
    verifier_result: _VerifierResult | None = None
    environment_setup: _Span | None = None
    agent_setup: _Span | None = None
    agent_execution: _Span | None = None
    verifier: _Span | None = None
    step_results: "list[TrialResult] | None" = None

    @property
    def rewards(self) -> dict[str, float]:
        return (self.verifier_result and self.verifier_result.rewards) or {}

    @property
    def reward(self) -> float | None:
        """The reward named `reward`, or else the only one. None if there is neither."""
        return self.rewards.get("reward", next(iter(self.rewards.values())) if len(self.rewards) == 1 else None)

    @property
    def failure(self) -> TrialFailure | None:
        """The trial's own exception, or else the first among its steps."""
        return next((part.exception_info for part in self._parts() if part.exception_info), None)

    @property
    def phases(self) -> dict[str, tuple[int, int]]:
        """Each phase's first start and last end over all steps, in microseconds since 1970."""
        phases, parts = {}, self._parts()
        for name in _PHASES:
            spans = [span for part in parts if (span := getattr(part, name)) and span.started_at and span.finished_at]
            if spans:
                phases[name] = to_us(spans[0].started_at), to_us(spans[-1].finished_at)
        return phases

    def _parts(self) -> list["TrialResult"]:
        return [self, *(self.step_results or [])]


def read_trial_result(path: Path) -> TrialResult:
    """Read a result.json. A damaged file is returned as a result that failed with `HarborError`."""
    with path.open("rb") as file:
        try:
            return msgspec.json.decode(file.read(_MAX_RESULT_BYTES), type=TrialResult)
        except msgspec.DecodeError as error:
            return TrialResult(TrialFailure("HarborError", f"The trial's result.json cannot be read: {error}"))
