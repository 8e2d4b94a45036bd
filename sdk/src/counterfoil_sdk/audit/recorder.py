"""Builds and spools records. Prompts and answers stop here: only their hashes go further."""

import logging
import sys
import time
import uuid
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from counterfoil_sdk import fields
from counterfoil_sdk.audit import values
from counterfoil_sdk.delivery.desktop import signal
from counterfoil_sdk.delivery.sender import Sender
from counterfoil_sdk.delivery.spool import Spool
from counterfoil_sdk.errors import NoReceipt, RecordLost, SpoolError, SpoolFull, Warnings
from counterfoil_sdk.settings import Settings

_WAIT_STEP_SECONDS = 0.5


@dataclass(frozen=True)
class Labels:
    """The validated policy tag, agent name and metadata that the application gives its calls."""

    tag: str
    agent: str | None
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class SaveResult:
    """The status of a saved record. With `audit_required`, `receipt` resolves when the backend responds."""

    summary: dict[str, Any]
    receipt: Future[dict[str, Any]] | None = None
    loss: str | None = None  # why the record was lost


class Recorder:
    """Hashes a call into a record, adds it to the spool, and waits for its receipt if required."""

    def __init__(self, settings: Settings, warn: Warnings) -> None:
        self._settings, self._warn = settings, warn
        self._key = values.load_key(settings)[0] if settings.api_key else ""
        self.spool = Spool(settings)
        self.sender = Sender(settings, self.spool, warn)
        self.lost_records = 0

    def require_room(self) -> None:
        """Wait for room in the spool or raise SpoolError, as `spool_full` says. Call it before the work to record."""
        settings = self._settings
        if settings.spool_full == "warn" or not settings.api_key:
            return
        deadline = time.monotonic() + (settings.spool_wait_timeout if settings.spool_full == "wait" else 0)
        while self.spool.is_full():
            if time.monotonic() >= deadline:
                raise SpoolFull(self.spool.full_message)
            self.sender.flush(0)  # ends the sender's backoff
            time.sleep(_WAIT_STEP_SECONDS)

    def save(
        self, labels: Labels, event_type: str, prompt: str, answer: str, signals: list[str], metadata: Mapping[str, Any]
    ) -> SaveResult:
        """Spool a record. `prompt` and `answer` are canonical JSON. A spool error is logged, not raised."""
        settings, event_id = self._settings, str(uuid.uuid4())
        tokens = min(values.estimate_tokens(prompt) + values.estimate_tokens(answer), fields.MAX_TOKENS)
        if not settings.api_key:
            signal(settings, "evaluating", labels.tag, tokens=tokens)
            signal(settings, "hash_ok", labels.tag, tokens=tokens, delivery="local_only")
            return SaveResult({"status": "local_only", "event_id": event_id})
        salt = self._salt(event_id)
        record = {
            "event_id": event_id,
            "event_type": event_type,
            "commitment_alg": values.SALTED if salt else values.PLAIN,
            "prompt_hash": values.commit(self._key, prompt, salt),
            "response_hash": values.commit(self._key, answer, salt),
            "token_count": tokens,
            "policy_tag": labels.tag,
            "pii_signals": signals,
        }
        if labels.agent:
            record["agent"] = labels.agent
        if sent := fields.filter_metadata(metadata, labels.tag, self._warn) | dict(labels.metadata):
            record["event_metadata"] = sent
        signal(settings, "evaluating", labels.tag, tokens=tokens)
        try:
            row_id, client_seq = self.spool.add(record)
        except SpoolError as error:
            return self._lost(event_id, error)
        self.sender.notice_record()
        signal(settings, "hash_ok", labels.tag, tokens=tokens, delivery="queued")
        receipt = self.sender.receipt(row_id) if settings.audit_required else None
        return SaveResult({"status": "queued", "event_id": event_id, "client_seq": client_seq}, receipt)

    def confirm(self, saved: SaveResult) -> dict[str, Any]:
        """Return the receipt if one is required, or else the summary. Raise NoReceipt if it does not arrive."""
        if saved.receipt is None or sys.is_finalizing():
            return _unconfirmed(saved)
        try:
            return saved.receipt.result(self._settings.receipt_timeout)
        except TimeoutError:
            raise self._timeout_error() from None

    async def confirm_async(self, saved: SaveResult) -> dict[str, Any]:
        import asyncio

        if saved.receipt is None:
            return _unconfirmed(saved)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(saved.receipt), self._settings.receipt_timeout)
        except TimeoutError:
            raise self._timeout_error() from None

    def _timeout_error(self) -> NoReceipt:
        cause = self.sender.last_error or "the backend has not responded"
        message = f"no receipt within {self._settings.receipt_timeout:g} s, so the record waits in the spool: {cause}"
        return NoReceipt(message)

    def _lost(self, event_id: str, error: SpoolError) -> SaveResult:
        self._warn(f"a record was lost: {error}", logging.ERROR)
        self.lost_records += 1
        receipt: Future[dict[str, Any]] = Future()
        receipt.set_exception(NoReceipt(f"the record was lost: {error}"))
        must_raise = self._settings.audit_required or self._settings.spool_full != "warn"
        return SaveResult({"status": "lost", "event_id": event_id}, receipt if must_raise else None, str(error))

    def _salt(self, event_id: str) -> str | None:
        if not (path := self._settings.salt_sidecar):
            return None
        try:
            return values.new_salt(path, event_id)
        except OSError as error:
            self._warn(f"records are not salted, because {path} cannot be written: {error.strerror}")
            return None


def _unconfirmed(saved: SaveResult) -> dict[str, Any]:
    if saved.loss:
        warnings.warn(f"counterfoil: a record was lost: {saved.loss}", RecordLost, stacklevel=1)
    return saved.summary
