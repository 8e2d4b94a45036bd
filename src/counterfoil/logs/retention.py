"""Deletes from the log at an admin's request. Each result says what a legal hold kept."""

import hashlib
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from counterfoil.access.workspaces import WorkspaceName, end_user_workspace, run_workspace
from counterfoil.admin.members import MemberService
from counterfoil.config.runtime import MAX_DAYS
from counterfoil.core.errors import HttpError, NeedsConfirmation
from counterfoil.logs.enforcement import RetentionEnforcer, held_fields
from counterfoil.logs.service import LogService
from counterfoil.records.log_types import CALL_TYPES, LOG_TYPES
from counterfoil.store.access.directory import NO_KEYS
from counterfoil.store.content.blobs import StoredErasure
from counterfoil.store.journal.erase import set_aside_files
from counterfoil.store.logs.schedule import (
    approve,
    approved_schedule,
    configured_schedule,
    days_ago,
    unapproved_loss,
)
from counterfoil.wire.jsontext import JsonObject

_EXPIRING_CALLS = tuple(name for name in CALL_TYPES if not LOG_TYPES[name].kept_forever)

Identifier = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")]


class Cleanup(BaseModel):
    """A request to delete log rows older than a number of days."""

    older_than_days: Annotated[int | None, Field(ge=0, le=MAX_DAYS, description="By default, the retention.")] = None


class Erasure(BaseModel, extra="forbid"):
    """A request to erase the content of one call, run, member or end user."""

    request_id: Identifier | None = None
    run: Annotated[Identifier | None, Field(description="A correlation id or a session id.")] = None
    member: Identifier | None = None
    end_user: Identifier | None = None
    workspace: WorkspaceName = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if sum(value is not None for value in (self.request_id, self.run, self.member, self.end_user)) != 1:
            raise ValueError("must name exactly one of `request_id`, `run`, `member` and `end_user`")
        if self.workspace and not (self.run or self.end_user):
            raise ValueError("may have `workspace` only together with `run` or `end_user`")
        return self


class RetentionService(RetentionEnforcer):
    """Runs the cleanups and erasures that an admin asks for."""

    def sweep(self, *, confirm: bool = False) -> JsonObject:
        """Run the retention cleanup. Raise `NeedsConfirmation` if it needs approval and `confirm` is not set."""
        with self._context.database.read() as connection:
            schedule = configured_schedule(connection)
            if not confirm and (loss := unapproved_loss(connection, schedule)):
                raise NeedsConfirmation(f"The retention settings would permanently delete {loss}.")
        with self._reserve.released():
            with self._context.locked() as connection:
                approve(connection, schedule)
                self._context.audit(connection, "logs", "sweep", None)
            return self.enforce()

    def clean_up(self, cleanup: Cleanup) -> JsonObject:
        """Delete old log rows. Usage records, audit rows and SDK records are kept."""
        days = self._approved_row_days() if cleanup.older_than_days is None else cleanup.older_than_days
        before_us = days_ago(days)
        with self._reserve.released():
            self._context.await_records()
            self._context.audit_intent("logs", "clean_up", older_than_days=days)
            deleted = self._purger.expire_rows(_EXPIRING_CALLS, before_us, "cleanup")
            self._jobs.expire_content(before_us)
            self._purger.reclaim_space()
        held = self._purger.count_held(dict.fromkeys(_EXPIRING_CALLS, before_us), {}, 0)
        return {"deleted": deleted, **held_fields(held, self._jobs.count_held(0, before_us))}

    def _approved_row_days(self) -> int:
        with self._context.database.read() as connection:
            if days := approved_schedule(connection).rows.get("endpoint"):
                return days
        message = "`older_than_days` is needed, since the retention is for ever or is waiting for confirmation."
        raise HttpError(422, "invalid_request", message, param="older_than_days")

    def erase(self, erasure: Erasure) -> JsonObject:
        """Erase content wherever it is held. The result's note says what may be left."""
        with self._reserve.released():
            stored = self._begin_erasure(erasure)
            result, (jobs, held_jobs) = self._carry_out(stored)
            files, is_reclaimed = self._clear_files([stored]), self._purger.reclaim_space()
        held = held_fields(result.held, held_jobs)
        has_matched = result.calls or held or jobs
        notes = {
            f"{held.pop('note', '')} Erase again once no hold applies.": held,
            f"The artifacts of {jobs:,} job{'s' * (jobs > 1)} go too: at once, or when a running one ends.": jobs,
            "No stored call with content matches it. If you expected one, check the spelling.": not has_matched,
            "Other calls contain some of the same content, and keep it.": result.shared_blobs,
            "A long read or a full disk keeps old pages in the database's files. Erase again later.": not is_reclaimed,
            f"These files could not be cleared, and may hold some of it: {', '.join(files)}.": files,
        }
        note = " ".join(text for text, applies in notes.items() if applies) or None
        uncleared = {"uncleared_files": files} if files else {}
        return {"erased": result.calls, "shared_pieces": result.shared_blobs, "note": note, **uncleared, **held}

    def _begin_erasure(self, erasure: Erasure) -> StoredErasure:
        context = self._context
        member = MemberService(context).find(context.read(NO_KEYS), erasure.member) if erasure.member else None
        end_user, workspace = context.audit_records.privacy.label(erasure.end_user), None  # as the log has it
        context.await_records()
        if erasure.request_id and not set_aside_files(context.data_dir):  # where a call can be without a row
            LogService(context.database, context.caller).find(erasure.request_id)
        with context.database.read() as connection:
            if erasure.run:
                workspace = run_workspace(connection, context.caller, erasure.run, erasure.workspace)
            elif end_user:
                workspace = end_user_workspace(connection, context.caller, end_user, erasure.workspace)
        ((resource, name),) = erasure.model_dump(exclude={"workspace"}, exclude_none=True).items()
        if end_user:  # an audit row is kept for ever, and must not name who asked to be forgotten
            name = f"sha256:{hashlib.sha256(end_user.encode()).hexdigest()[:12]}"  # a whole one is masked as a key
        details = {"workspace": workspace.name} if workspace else {}
        context.audit_intent("call" if erasure.request_id else resource, "erase", name, **details)
        ids = member.id if member else None, workspace.id if workspace else None
        return self._purger.begin_erasure(erasure.request_id, erasure.run, *ids, end_user)
