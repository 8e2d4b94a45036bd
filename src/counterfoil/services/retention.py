"""What leaves the log: by its age, or because an admin says so."""

import time
from collections.abc import Callable
from typing import Annotated, Self, get_args

from pydantic import BaseModel, Field, model_validator

from counterfoil.clock import DAY_US, now_us
from counterfoil.config import LoggingSettings
from counterfoil.config.logging_settings import MAX_DAYS
from counterfoil.errors import HttpError
from counterfoil.records.record import LogType
from counterfoil.services.holders import Desk
from counterfoil.services.logs import LogService
from counterfoil.services.members import MemberService
from counterfoil.store.removal import Removal
from counterfoil.store.settings import read_logging
from counterfoil.wire.jsontext import JsonObject

_LOG_TYPES: tuple[LogType, ...] = get_args(LogType)
Named = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")]


class Cleanup(BaseModel):
    older_than_days: Annotated[int | None, Field(ge=0, le=MAX_DAYS, description="By default, the retention.")] = None


class Erasure(BaseModel, extra="forbid"):
    request_id: Named | None = None
    run: Annotated[Named | None, Field(description="A correlation id or a session id.")] = None
    member: Named | None = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if sum(value is not None for value in (self.request_id, self.run, self.member)) != 1:
            raise ValueError("must name exactly one of `request_id`, `run` and `member`")
        return self


class RetentionService:
    def __init__(self, desk: Desk, pause: Callable[[float], None] = time.sleep) -> None:
        self._desk = desk
        self._removal = Removal(desk.database, pause)

    def sweep(self) -> JsonObject:
        settings, removal = self._settings(), self._removal
        swept = dict.fromkeys(("logs", "usage_records", "bodies", "totals"), 0)
        by_days = {
            days: tuple(kind for kind in _LOG_TYPES if settings.retention_days(kind) == days)
            for days in map(settings.retention_days, _LOG_TYPES)
        }
        for days, log_types in by_days.items():
            if days:
                before_us = _ago(days)
                swept["logs"] += removal.delete_logs(log_types, before_us)
                swept["usage_records"] += removal.delete_usage(log_types, before_us)
        if settings.body_retention_days:
            swept["bodies"] = removal.expire_content(_ago(settings.body_retention_days))
        if settings.totals_retention_days:
            swept["totals"] = removal.delete_totals(_ago(settings.totals_retention_days))
        removal.give_space_back()
        return swept

    def clean_up(self, cleanup: Cleanup) -> JsonObject:
        """Usage records and audit rows stay."""
        days = cleanup.older_than_days
        if days is None and not (days := self._settings().log_retention_days):
            message = "`older_than_days` is needed, since the retention is for ever."
            raise HttpError(422, "invalid_request", message, param="older_than_days")
        before_us = _ago(days)
        self._desk.await_records()
        deleted = self._removal.delete_logs(tuple(kind for kind in _LOG_TYPES if kind != "audit"), before_us)
        self._removal.give_space_back()
        return {"deleted": deleted}

    def erase(self, erasure: Erasure) -> JsonObject:
        desk = self._desk
        member = MemberService(desk).find(desk.read(), erasure.member) if erasure.member else None
        desk.await_records()
        if erasure.request_id:
            LogService(desk.database, desk.caller).find(erasure.request_id)
        dropped = self._removal.erase_content(erasure.request_id, erasure.run, member.id if member else None)
        notes = []
        if dropped.shared_pieces:
            notes.append("Other calls hold some of the same content, and keep it.")
        if not self._removal.give_space_back():
            notes.append("A long read keeps old pages in the write-ahead log. Erase again once it has ended.")
        return {"erased": dropped.calls, "shared_pieces": dropped.shared_pieces, "note": " ".join(notes) or None}

    def _settings(self) -> LoggingSettings:
        with self._desk.database.read() as connection:
            return read_logging(connection)


def _ago(days: int) -> int:
    return now_us() - days * DAY_US
