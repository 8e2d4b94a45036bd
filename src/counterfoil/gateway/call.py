"""Everything known so far about one call."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from counterfoil.config import Target
from counterfoil.gateway.capture import Capture
from counterfoil.gateway.endpoints import Endpoint
from counterfoil.gateway.known_inputs import Outline
from counterfoil.gateway.ports import Hold, Outbound
from counterfoil.gateway.visit import RawHeaders, Visit
from counterfoil.records.record import Caller, Record
from counterfoil.wire.meter import Meter
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.tap import Tap


@dataclass(slots=True, eq=False)
class Call:
    visit: Visit
    caller: Caller
    endpoint: Endpoint
    meter: Meter
    started: float = field(default_factory=time.monotonic)
    parent_request_id: str | None = None
    member_secrets: Sequence[str] = ()

    request: ModelRequest | None = None
    target: Target | None = None
    outline: Outline | None = None
    hold: Hold | None = None
    outbound: Outbound | None = None
    edits: list[str] = field(default_factory=list)
    capture: Capture | None = None
    opening: Record | None = None  # what stands if the process dies

    provider_status: int | None = None
    reply_headers: RawHeaders = field(default_factory=list)
    reply_body: bytes = b""
    tap: Tap | None = None
    first_output_at: float | None = None

    billed_later: bool = False
    stored_ids: tuple[str, ...] = ()
    is_recorded: bool = False
    ending: Record | None = None

    @classmethod
    def open(cls, visit: Visit, caller: Caller, endpoint: Endpoint) -> "Call":
        return cls(visit, caller, endpoint, endpoint.protocol.new_meter())

    @property
    def model(self) -> str | None:
        """As the client named it."""
        return self.request.model if self.request else None

    @property
    def provider_model(self) -> str | None:
        return (self.target.model if self.target else None) or self.model

    @property
    def is_notional(self) -> bool:
        return self.target is not None and self.target.provider.is_notional

    @property
    def secrets(self) -> Sequence[str | None]:
        """The caller's own, which no record may hold."""
        passes_login = self.target is not None and self.target.provider.auth == "client"
        return *(self.visit.credentials() if passes_login else (self.visit.credential,)), *self.member_secrets

    @property
    def lowered_limit(self) -> int | None:
        return self.hold.output_limit if self.hold else None

    def note_edit(self, edit: str) -> None:
        if edit not in self.edits:
            self.edits.append(edit)
