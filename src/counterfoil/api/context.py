"""What a route is given, and how it answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec
from fastapi import Depends, Request, Response

from counterfoil.access.audit import Scribe
from counterfoil.access.budgets import Budgets
from counterfoil.access.door import Door
from counterfoil.access.install_secret import InstallSecret
from counterfoil.access.keyring import Keyring
from counterfoil.access.refusals import Refusals
from counterfoil.config import Config
from counterfoil.gateway.visit import Visit
from counterfoil.records.gate import LiveGate
from counterfoil.records.record import Caller
from counterfoil.runs.service import Runs
from counterfoil.services.desk import Desk
from counterfoil.services.notary import Notary
from counterfoil.services.providers import Health
from counterfoil.services.reloads import Reloads
from counterfoil.services.sdk.intake import Intake
from counterfoil.tools.mcp.proxy import McpProxy
from counterfoil.tracing.metrics import Metrics


@dataclass(frozen=True)
class Backend:
    reloads: Reloads
    health: Health
    desk: Desk  # the operator's
    gate: LiveGate
    door: Door
    refusals: Refusals
    budgets: Budgets
    notary: Notary
    intake: Intake
    check_room: Callable[[], None]
    is_behind: Callable[[], bool]
    secret: InstallSecret
    metrics: Metrics
    runs: Runs
    keyring: Keyring
    public_url: str | None
    is_sample: bool
    mcp: McpProxy

    @property
    def config(self) -> Config:
        return self.reloads.config


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


async def _visit(request: Request) -> Visit:
    visit: Visit = request.state.visit
    return visit


TheBackend = Annotated[Backend, Depends(_backend)]
TheCaller = Annotated[Caller, Depends(_caller)]
TheVisit = Annotated[Visit, Depends(_visit)]


async def _desk(request: Request, backend: TheBackend, caller: TheCaller, visit: TheVisit) -> Desk:
    scribe = Scribe(backend.gate.current.knowing(*visit.credentials()), visit, request.state.usual_status)
    return replace(backend.desk, caller=caller, scribe=scribe)


TheDesk = Annotated[Desk, Depends(_desk)]


class Json(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)
