"""The parts of a gateway that all of its calls share."""

from collections.abc import Callable, Sequence
from typing import Any

from counterfoil.config import Target
from counterfoil.gateway.estimator import CostEstimator
from counterfoil.gateway.ports import Admission
from counterfoil.gateway.recorder import OpenRecord, Recorder
from counterfoil.gateway.types import Call, ToolLoop
from counterfoil.gateway.watchdog import Watchdog
from counterfoil.pricing.pricer import Pricer
from counterfoil.routing.breakers import Breakers
from counterfoil.routing.router import Router
from counterfoil.upstream.base import Upstream
from counterfoil.wire.request import ModelRequest

# Returns None if the gateway runs no tools for this request at this provider.
StartToolLoop = Callable[[Call, ModelRequest, Target, OpenRecord], ToolLoop | None]


class Services:
    """What a call uses on its way. `serve`, `sidecar`, `record` and `replay` differ only in what they put here."""

    def __init__(
        self,
        router: Router,
        admission: Admission,
        upstream: Upstream,
        recorder: Recorder,
        start_tool_loop: StartToolLoop | None = None,
        member_secrets: Callable[[int | None], Sequence[str]] = lambda member_id: (),
    ) -> None:
        self.router = router
        self.admission = admission
        self.upstream = upstream
        self.recorder = recorder
        self.start_tool_loop = start_tool_loop
        self._member_secrets = member_secrets
        self.timeouts = router.config.timeouts
        self.pricer = Pricer(router.target_at)
        self.estimator = CostEstimator(self.pricer, router)
        self.breakers = Breakers()
        self.open_calls: dict[Watchdog, Call] = {}

    def open_record(self, call: Call, **fields: Any) -> OpenRecord:
        secrets = call.info.credential, *self._member_secrets(call.caller.member_id)
        return self.recorder.open(call.info, call.caller, secrets, **fields)
