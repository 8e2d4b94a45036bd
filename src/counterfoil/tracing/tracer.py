"""Decides which spans go where. Nothing here blocks or builds a span, and any thread may call it."""

import threading
from collections.abc import Callable, Mapping
from functools import partial

import aiohttp

from counterfoil.records.gate import Gate
from counterfoil.tracing.backlog import Backlog, Parcel
from counterfoil.tracing.courier import Courier
from counterfoil.tracing.destinations import Destination, otlp_backend, platform_langfuse, resource_of
from counterfoil.tracing.trials import TrialTrace, trial_spans

_SMALL_PARCEL = 2 << 10


class Tracing:
    """services/tracing.py builds it."""

    def __init__(self, env: Mapping[str, str], gate: Gate, guarded_session: Callable[[], aiohttp.ClientSession]):
        self.backlog = Backlog()
        self._gate = gate
        self._otlp = otlp_backend(env)
        self._for_everyone = tuple(dict.fromkeys(filter(None, (self._otlp, platform_langfuse(env)))))
        self._by_member: dict[int | None, tuple[Destination, ...]] = {}
        resource = resource_of(env if self._for_everyone else {})
        self._new_courier = partial(Courier, self.backlog, env, resource, guarded_session)
        self._courier: Courier | None = None  # until there is something to send
        self._is_closed = False
        self._lock = threading.Lock()

    def follow(self, members: Mapping[int, Destination]) -> None:
        """What still waits for a destination that its member has given up is not sent."""
        self._by_member = {
            member_id: tuple(dict.fromkeys((*self._for_everyone, own))) for member_id, own in members.items()
        }
        self.backlog.keep_only({*self._for_everyone, *members.values()}.__contains__)

    def trial(self, trace: TrialTrace) -> None:
        destinations = self._by_member.get(trace.member_id, self._for_everyone)
        self._send(destinations, Parcel(partial(trial_spans, trace, self._gate.label), _SMALL_PARCEL))

    def close(self) -> None:
        """Sends what is waiting, for two seconds at most."""
        with self._lock:
            courier, self._courier, self._is_closed = self._courier, None, True
        if courier is not None:
            courier.close()

    def _send(self, destinations: tuple[Destination, ...], parcel: Parcel) -> None:
        for destination in destinations:
            if lane := self.backlog.add(destination, parcel):
                with self._lock:
                    if not self._is_closed:
                        self._courier = self._courier or self._new_courier()
                        self._courier.serve(lane)
