"""Tracks what the sidecar's run has spent, and admits calls under its cap. Amounts are in picodollars."""

import asyncio
import errno
import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from counterfoil.core import money
from counterfoil.core.budget import Charge
from counterfoil.core.errors import HttpError
from counterfoil.core.usage import Usage
from counterfoil.formats.sidecar import STATS, USAGE, SidecarFiles
from counterfoil.gateway.ports import Admission, MaxCost
from counterfoil.gateway.types import Call, PreparedAttempt
from counterfoil.pricing.cost import UNPRICED_RESERVATION, CostBound, cost_rounded_up
from counterfoil.wire.jsontext import JsonObject

logger = logging.getLogger(__name__)

_COUNTS = ("requests", "prompt_tokens", "completion_tokens")


class _Snapshot(Struct):
    evaluation_run_id: str
    total_cost_usd: Annotated[float, Meta(ge=0, le=1e12)]
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    models: list[str] = []


class SpendTracker:
    """A run's spend, shared with restarts and other processes through a file. Disk failures raise `OSError`."""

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

    def refresh(self) -> None:
        """Read what other processes of the run have spent."""
        if self._files:
            with self._files.usage() as stored:
                self._merge(self._files, stored)

    def save(self) -> None:
        self.book(0, Usage(), None)

    def book(self, cost: int, usage: Usage, model: str | None) -> None:
        """Add a call's cost and usage, and save the snapshot. If `model` is None, no request is counted."""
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
        snapshot = self._read(stored, files)
        if stored and snapshot and snapshot.evaluation_run_id != self._run_id:
            files.archive_usage(snapshot.evaluation_run_id, stored)
            snapshot = self._read(files.archived_usage(self._run_id), files)
        if snapshot:
            if snapshot.total_cost_usd > _usd(self.spent):
                self.spent = money.from_usd(Decimal(repr(snapshot.total_cost_usd)))
            self._counts = {name: max(count, getattr(snapshot, name)) for name, count in self._counts.items()}
            self._models.update(snapshot.models)

    def _read(self, stored: bytes | None, files: SidecarFiles) -> _Snapshot | None:
        """Decode a snapshot. Rebuild a damaged one from the statistics, or raise `OSError` if there are none."""
        try:
            return None if stored is None else msgspec.json.decode(stored.decode("utf-8-sig"), type=_Snapshot)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            path, rebuilt = str(files.directory / USAGE), files.usage_from_stats(self._run_id)
        if rebuilt is None:
            raise OSError(errno.EILSEQ, "it is damaged, so the run's spend is unknown", path)
        logger.warning("%s is damaged, so the run's spend is taken from %s.", path, STATS)
        return msgspec.convert(rebuilt, _Snapshot)


def _usd(amount: int) -> float:
    return round(amount / money.PICO_PER_USD, 10)


@dataclass
class _Reservation:
    """A placeholder for the pipeline. `SidecarAdmission.release` frees the money, once the cost is booked."""

    is_capped: bool
    charge: Charge = field(default=Charge(0, ()))
    amount: int = 0
    output_limit: int | None = None

    def overshoot(self, cost: int) -> int:
        return 0

    def book_attempt(self, cost: int | None) -> None:
        """Do nothing, since a sidecar's call has only one attempt."""

    def mark_recorded(self) -> None:
        pass


class _InProgress(NamedTuple):
    model: str | None
    held: int  # what other calls must leave room for


class SidecarAdmission(Admission):
    """Admits calls until the run is over its cap. At most one call in progress can be the one that crosses it."""

    def __init__(self, spend: SpendTracker, is_cap_set: bool) -> None:
        self._spend = spend
        self._is_cap_set = is_cap_set
        self._open: dict[str, _InProgress] = {}  # by request id
        self._highest_cost: dict[str | None, int] = {}  # by model
        self._released = asyncio.Event()

    def check_budget(self) -> None:
        spend = self._spend
        if spend.spent > spend.cap:
            spent, cap = money.format_usd(spend.spent), money.format_usd(spend.cap)
            message = f"The run is over its budget: ${spent} of ${cap} is spent."
            raise HttpError(429, "budget_exceeded", message, headers={"x-should-retry": "false"})

    async def reserve(self, call: Call, attempt: PreparedAttempt, max_cost: MaxCost) -> _Reservation:
        """Reserve the call's maximum cost. Wait while it could exceed the cap together with the calls in progress."""
        self.check_budget()
        bound = max_cost(money.MAX_AMOUNT)
        while (
            self._open and (bound.amount if bound else 0) + sum(each.held for each in self._open.values()) > self._left
        ):
            await self._released.wait()
            self.check_budget()
        if self._is_cap_set and bound and 0 < self._left < cost_rounded_up(1, bound.output_rate):
            # Its response would be withheld anyway, so sending it would only take the bill past the cap.
            message = f"The run's budget of ${money.format_usd(self._spend.cap)} is used up."
            raise HttpError(429, "budget_exceeded", message, headers={"x-should-retry": "false"})
        reservation = _Reservation(self._is_cap_set)
        if bound:
            reservation.output_limit = limit = _affordable_limit(bound, self._left) if self._is_cap_set else None
            reservation.amount = bound.amount_for(limit or bound.output_limit)
        elif self._is_cap_set:
            reservation.amount = min(UNPRICED_RESERVATION, self._left)
        # The provider's reported cost is what counts, and only a response shows how it compares with the list price.
        highest = self._highest_cost.get(attempt.model)
        held = max(reservation.amount, highest or 0, UNPRICED_RESERVATION * (highest is None or bound is None))
        self._open[call.info.request_id] = _InProgress(attempt.model, held)
        return reservation

    @property
    def _left(self) -> int:
        return self._spend.cap - self._spend.spent

    def was_sent(self, call: Call) -> bool:
        return call.info.request_id in self._open

    def release(self, call: Call, cost: int | None) -> None:
        """Release a call's reservation. `cost` is None unless the call succeeded."""
        if (entry := self._open.pop(call.info.request_id, None)) and cost is not None:
            self._highest_cost[entry.model] = max(cost, self._highest_cost.get(entry.model, 0))
        self._released.set()
        self._released = asyncio.Event()


def _affordable_limit(bound: CostBound, left: int) -> int | None:
    """Return the output limit that the rest of the cap pays for, or None if the request's own will do."""
    if bound.highest_limit < bound.output_limit:
        return None  # the model's maximum is not known, and a limit that is safe for any model is too low
    # The bound on input is generous. It must not cut short an answer that the run can afford.
    room = max(left, 2 * bound.fixed_cost, bound.amount_for(bound.lowest_limit))
    return bound.limit_within(room) if bound.amount > room else None
