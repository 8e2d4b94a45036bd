"""Deletes from the log, by age or at an admin's request."""

import time
from collections.abc import Callable
from typing import Annotated, Self

import msgspec
from pydantic import BaseModel, Field, model_validator

from counterfoil.access.context import ServiceContext
from counterfoil.access.workspaces import WorkspaceName, run_workspace
from counterfoil.admin.members import MemberService
from counterfoil.config import LoggingSettings
from counterfoil.config.runtime import MAX_DAYS
from counterfoil.core.clock import DAY_US, now_us
from counterfoil.core.errors import HttpError
from counterfoil.core.ids import new_ulid
from counterfoil.ledger.leaf import Purge
from counterfoil.logs.service import LogService
from counterfoil.records.log_types import CALL_TYPES, LOG_TYPES
from counterfoil.records.record import Record
from counterfoil.store.access.directory import NO_KEYS
from counterfoil.store.access.settings import read_logging
from counterfoil.store.jobs.artifacts import JobPurger
from counterfoil.store.jobs.results import record_old_results
from counterfoil.store.logs.purge import Purger
from counterfoil.wire.jsontext import JsonObject

ARCHIVE_DAYS = 7  # after an uploaded archive's last use
_EXPIRING = tuple(name for name, spec in LOG_TYPES.items() if not spec.kept_forever)

Identifier = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")]


class Cleanup(BaseModel):
    """A request to delete log rows older than a number of days."""

    older_than_days: Annotated[int | None, Field(ge=0, le=MAX_DAYS, description="By default, the retention.")] = None


class Erasure(BaseModel, extra="forbid"):
    """A request to erase the content of one call, one run or one member."""

    request_id: Identifier | None = None
    run: Annotated[Identifier | None, Field(description="A correlation id or a session id.")] = None
    member: Identifier | None = None
    workspace: WorkspaceName = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if sum(value is not None for value in (self.request_id, self.run, self.member)) != 1:
            raise ValueError("must name exactly one of `request_id`, `run` and `member`")
        if self.workspace and not self.run:
            raise ValueError("may have `workspace` only together with `run`")
        return self


class RetentionService:
    """Runs retention cleanups and erasures, and declares each purge in the ledger."""

    def __init__(self, context: ServiceContext, pause: Callable[[float], None] = time.sleep) -> None:
        self._context = context
        self._purger = Purger(context.database, self._purge_record, pause)
        self._jobs = JobPurger(context.database, context.data_dir)

    def sweep(self) -> JsonObject:
        self._context.audit_intent("logs", "sweep")
        return self.enforce()

    def enforce(self) -> JsonObject:
        """Delete what is past its retention, and return counts. It adds a ledger entry only if it deletes something."""
        settings, purger = self._settings(), self._purger
        if purger.needs_opening_balance():
            record_old_results(self._context.database)
            purger.record_opening_balance()
        counts = dict.fromkeys(("logs", "usage_records", "bodies", "totals"), 0)
        by_days = {
            days: tuple(kind for kind in _EXPIRING if settings.retention_days(kind) == days)
            for days in map(settings.retention_days, _EXPIRING)
        }
        for days, log_types in by_days.items():
            if days:
                logs, usage_records = purger.expire(log_types, _ago(days))
                counts["logs"] += logs
                counts["usage_records"] += usage_records
        if settings.body_retention_days:
            counts["bodies"] = purger.expire_content(_ago(settings.body_retention_days))
        if settings.totals_retention_days:
            counts["totals"] = purger.delete_totals(_ago(settings.totals_retention_days))
        try:
            return counts | self._expire_jobs(settings)
        finally:
            purger.reclaim_space()

    def _expire_jobs(self, settings: LoggingSettings) -> dict[str, int]:
        """Expire jobs with the rows of their calls, and artifacts with the bodies."""
        jobs, row_days, body_days = self._jobs, settings.retention_days("endpoint"), settings.body_retention_days
        jobs.purge_marked()
        artifacts = jobs.expire_content(_ago(body_days)) if body_days else 0
        jobs.expire_archives(_ago(min(filter(None, (row_days, body_days, ARCHIVE_DAYS)))))
        return {
            "jobs": jobs.expire(_ago(row_days), self._purger.declare) if row_days else 0,
            "job_artifacts": artifacts,
        }

    def clean_up(self, cleanup: Cleanup) -> JsonObject:
        """Delete old log rows. Usage records, audit rows and SDK records are kept."""
        days = cleanup.older_than_days
        if days is None and not (days := self._settings().log_retention_days):
            message = "`older_than_days` is needed, since the retention is for ever."
            raise HttpError(422, "invalid_request", message, param="older_than_days")
        before_us = _ago(days)
        self._context.await_records()
        self._context.audit_intent("logs", "clean_up", older_than_days=days)
        deleted = self._purger.clean_up(tuple(name for name in _EXPIRING if name in CALL_TYPES), before_us)
        self._jobs.expire_content(before_us)
        self._purger.reclaim_space()
        return {"deleted": deleted}

    def erase(self, erasure: Erasure) -> JsonObject:
        context = self._context
        member = MemberService(context).find(context.read(NO_KEYS), erasure.member) if erasure.member else None
        context.await_records()
        if erasure.request_id:
            LogService(context.database, context.caller).find(erasure.request_id)
        with context.database.read() as connection:
            workspace = (
                run_workspace(connection, context.caller, erasure.run, erasure.workspace) if erasure.run else None
            )
        ((resource, name),) = erasure.model_dump(exclude={"workspace"}, exclude_none=True).items()
        details = {"workspace": workspace.name} if workspace else {}
        context.audit_intent("call" if erasure.request_id else resource, "erase", name, **details)
        selection = erasure.request_id, erasure.run, member.id if member else None, workspace.id if workspace else None
        result, notes = self._purger.erase_content(*selection), []
        if jobs := self._jobs.erase(*selection):
            notes.append(
                f"The artifacts of {jobs:,} job{'s' * (jobs > 1)} go too: at once, or when a running one ends."
            )
        if result.shared_blobs:
            notes.append("Other calls contain some of the same content, and keep it.")
        if not self._purger.reclaim_space():
            notes.append("A long read keeps old pages in the write-ahead log. Erase again once it has ended.")
        return {"erased": result.calls, "shared_pieces": result.shared_blobs, "note": " ".join(notes) or None}

    def _purge_record(self, purge: Purge) -> Record:
        record = self._context.audit_records.succeeded(self._context.caller, "logs", "purge", None, {})
        record.metadata["purge"] = msgspec.to_builtins(purge)  # not masked, or a digest could be taken for a secret
        if self._context.audit_records.info:  # the request's id is already used by its own audit row
            record.parent_request_id, record.request_id = record.request_id, new_ulid()
        return record

    def _settings(self) -> LoggingSettings:
        with self._context.database.read() as connection:
            return read_logging(connection)


def _ago(days: int) -> int:
    return now_us() - days * DAY_US
