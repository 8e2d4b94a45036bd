"""What the run has spent. The snapshot on disk carries it over a restart, and between processes."""

import errno
from contextlib import ExitStack
from decimal import Decimal
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from counterfoil import money
from counterfoil.formats.sidecar_files import USAGE, SidecarFiles
from counterfoil.usage import Usage
from counterfoil.wire.jsontext import JsonObject

_COUNTS = ("requests", "prompt_tokens", "completion_tokens")


class _Snapshot(Struct):
    evaluation_run_id: str
    total_cost_usd: Annotated[float, Meta(ge=0, le=1e12)]
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    models: list[str] = []


class Tally:
    """Whatever touches the snapshot raises `OSError`."""

    def __init__(self, run_id: str, cap: int, files: SidecarFiles | None) -> None:
        self._run_id = run_id
        self._files = files
        self.cap = cap
        self.spent = 0
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._models: set[str] = set()

    def snapshot(self) -> JsonObject:
        return {
            "evaluation_run_id": self._run_id,
            "total_cost_usd": _usd(self.spent),
            "max_cost_usd": _usd(self.cap),
            "budget_remaining_usd": _usd(self.cap - self.spent),
            **self._counts,
            "models": sorted(self._models),
        }

    def catch_up(self) -> None:
        """With what other processes of the run have spent."""
        if self._files:
            with self._files.usage() as stored:
                self._merge(self._files, stored)

    def save(self) -> None:
        self.book(0, Usage(), None)

    def book(self, cost: int, usage: Usage, model: str | None) -> None:
        """With no model, it counts no request."""
        with ExitStack() as locked:
            try:
                if self._files:
                    self._merge(self._files, locked.enter_context(self._files.usage()))
            finally:
                self._add(cost, usage, model)  # the cap holds even if the disk fails
            if self._files:
                self._files.replace_usage(self.snapshot())

    def _add(self, cost: int, usage: Usage, model: str | None) -> None:
        self.spent += cost
        for name, count in zip(_COUNTS, (model is not None, usage.prompt_tokens, usage.completion_tokens), strict=True):
            self._counts[name] += count or 0
        self._models.update(filter(None, [model]))

    def _merge(self, files: SidecarFiles, stored: bytes | None) -> None:
        snapshot = _read(stored, files)
        if stored and snapshot and snapshot.evaluation_run_id != self._run_id:
            files.shelve_usage(snapshot.evaluation_run_id, stored)
            snapshot = _read(files.shelved_usage(self._run_id), files)
        if snapshot:
            if snapshot.total_cost_usd > _usd(self.spent):
                self.spent = money.from_usd(Decimal(repr(snapshot.total_cost_usd)))
            self._counts = {name: max(count, getattr(snapshot, name)) for name, count in self._counts.items()}
            self._models.update(snapshot.models)


def _read(stored: bytes | None, files: SidecarFiles) -> _Snapshot | None:
    try:
        return None if stored is None else msgspec.json.decode(stored.decode("utf-8-sig"), type=_Snapshot)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise OSError(errno.EILSEQ, "it is damaged, so the run's spend is unknown", str(files.folder / USAGE)) from None


def _usd(amount: int) -> float:
    return round(amount / money.PICO_PER_USD, 10)
