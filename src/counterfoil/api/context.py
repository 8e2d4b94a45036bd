"""What a route is given, and how it answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec
from fastapi import Depends, Request, Response

from counterfoil.access.budgets import Budgets
from counterfoil.access.door import Door
from counterfoil.access.keyring import Keyring
from counterfoil.gateway.visit import Visit
from counterfoil.records.record import Caller
from counterfoil.services.holders import Desk


@dataclass(frozen=True)
class Backend:
    desk: Desk  # the operator's
    keyring: Keyring
    door: Door
    budgets: Budgets
    check_room: Callable[[], None]
    is_behind: Callable[[], bool]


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


async def _desk(backend: TheBackend, caller: TheCaller) -> Desk:
    return replace(backend.desk, caller=caller)


TheDesk = Annotated[Desk, Depends(_desk)]


class Json(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)
