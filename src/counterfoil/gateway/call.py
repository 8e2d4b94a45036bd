"""Everything known so far about one call."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from counterfoil.config import Target
from counterfoil.gateway.capture import BodyCapture
from counterfoil.gateway.known_inputs import Outline
from counterfoil.gateway.ports import Reservation, SearchLoop
from counterfoil.gateway.visit import RawHeaders, RequestInfo
from counterfoil.records.record import Attempt, Caller, Record
from counterfoil.upstream.base import ProviderRequest
from counterfoil.wire.base import Endpoint, WireProtocol
from counterfoil.wire.meter import Meter
from counterfoil.wire.observer import StreamObserver
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.translation import Translation


@dataclass(slots=True, eq=False)
class Call:
    info: RequestInfo
    caller: Caller
    endpoint: Endpoint
    protocol: WireProtocol  # the provider's
    meter: Meter
    started: float = field(default_factory=time.monotonic)
    parent_request_id: str | None = None
    member_secrets: Sequence[str] = ()
    is_verbatim: bool = False  # it goes out once, in its own protocol, and the gateway does not search for it

    request: ModelRequest | None = None  # as the client sent it
    asked: ModelRequest | None = None  # the same, with the model that smart routing chose
    targets: Sequence[Target] = ()
    capture: BodyCapture | None = None
    search: SearchLoop | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    edits: list[str] = field(default_factory=list)
    opening: Record | None = None  # what stands if the process dies
    earlier: tuple[Attempt, ...] = ()
    booked: tuple[Reservation, ...] = ()  # theirs

    # Of the present attempt.
    target: Target | None = None
    sent: ModelRequest | None = None  # in the provider's protocol
    translation: Translation | None = None
    outline: Outline | None = None
    hold: Reservation | None = None
    outbound: ProviderRequest | None = None
    provider_status: int | None = None
    reply_headers: RawHeaders = field(default_factory=list)
    reply_body: bytes = b""
    tap: StreamObserver | None = None

    shown: StreamObserver | None = None  # on the client's stream, where that is not the provider's
    first_output_at: float | None = None
    billed_later: bool = False
    stored_ids: tuple[str, ...] = ()
    is_recorded: bool = False
    ending: Record | None = None

    @classmethod
    def open(cls, info: RequestInfo, caller: Caller, endpoint: Endpoint) -> "Call":
        return cls(info, caller, endpoint, endpoint.protocol, endpoint.protocol.new_meter())

    @property
    def model(self) -> str | None:
        """By its name at the gateway."""
        return self.asked.model if self.asked else None

    @property
    def provider_model(self) -> str | None:
        return (self.target.model if self.target else None) or self.model

    @property
    def known_model(self) -> str:
        """By the name that its limits are known under."""
        target = self.target
        return (target and (target.price_as or target.model)) or self.model or ""

    @property
    def is_notional(self) -> bool:
        return self.target is not None and self.target.provider.is_notional

    @property
    def secrets(self) -> Sequence[str | None]:
        """The caller's own, which no record may hold."""
        for target in self.targets:
            if target.provider.auth == "client":
                return *self.info.credentials(), *self.member_secrets
        return self.info.credential, *self.member_secrets

    @property
    def lowered_limit(self) -> int | None:
        return self.hold.output_limit if self.hold else None

    @property
    def reply(self) -> StreamObserver | bytes:
        """What the client gets."""
        return self.shown or self.tap or self.reply_body

    def note_edit(self, edit: str) -> None:
        if edit not in self.edits:
            self.edits.append(edit)

    def forget_attempt(self) -> None:
        self.outline = self.hold = self.outbound = self.provider_status = self.tap = None
        self.meter, self.reply_headers, self.reply_body = self.protocol.new_meter(), [], b""
