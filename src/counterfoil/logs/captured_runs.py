"""Reads a whole run, with its bodies, from a server's log."""

from collections.abc import Callable
from functools import lru_cache, partial

from counterfoil.access.context import ServiceContext
from counterfoil.access.scope import sees_everything, visible_rows
from counterfoil.core.errors import HttpError
from counterfoil.records.captured import CapturedCall, CapturedRun
from counterfoil.store.content.blobs import Absence, Content, read_content
from counterfoil.store.database import Database
from counterfoil.store.ledger import entries
from counterfoil.store.logs import queries
from counterfoil.store.logs.append import record_from_row
from counterfoil.store.logs.details import DetailsCodec
from counterfoil.store.logs.filters import LogFilter
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import as_object

MAX_CALLS = 100_000

_REASONS = {
    "bodies_disabled": "`log_input_output` was off",
    "sampled_out": "`sampling_rate` left it out",
    "expired": "it is past `body_retention_days` or `log_retention_days`",
    "erased": "it was erased",
    "_truncated": "it was over `max_logged_body_bytes`",
    "_assembled": "its stream could not be rebuilt, and `log_raw_stream` was off",
    "_capture_failed": "the gateway failed to keep it",
}


def read_captured_run(context: ServiceContext, run_id: str) -> CapturedRun:
    """Read a run, or raise `HttpError` if content is missing. Refused calls have none, and are left out."""
    log_filter = visible_rows(context.caller, LogFilter({"log_type": "endpoint"}, run_id=run_id))
    context.await_records()
    with context.database.read() as connection:
        positions = entries.positions(connection, log_filter)
        if not 0 < len(positions) <= MAX_CALLS:
            message = (
                f"A run may have up to {MAX_CALLS:,} calls."
                if positions
                else "No call has that correlation id or session id."
            )
            raise HttpError(422 if positions else 404, "run_not_found", message, param="run")
        rows = sorted(queries.newest(connection, log_filter, MAX_CALLS), key=lambda row: row["id"])
        if cleaned := set(positions) - {row["id"] - 1 for row in rows}:
            usage = jsontext.loads(next(entries.at(connection, [min(cleaned)])).entry.usage or b"{}")
            raise _not_kept(usage.get("request_id", ""), "a clean-up has deleted its row")
    calls, codec = [], DetailsCodec()
    cached_content = lru_cache(1)(partial(_content, context.database))  # a request and its response are read together
    for row in rows:
        if (record := record_from_row(row, codec.details(row["details"]))).attempts:
            read = partial(cached_content, row["id"], record.request_id)
            calls.append(CapturedCall(record, partial(_body, read, "request"), partial(_body, read, "response")))
            read()  # so that it fails before anything is written
    if sees_everything(context.caller):
        context.audit_intent("run", "export", run_id)
    return CapturedRun(calls, is_masked=True)


def _body(read: Callable[[], Content], side: str) -> bytes:
    body: bytes = getattr(read(), side)
    return body


def _content(database: Database, call_id: int, request_id: str) -> Content:
    with database.read() as connection:
        content: Content | Absence = read_content(connection, call_id)
    if not isinstance(content, Content):
        raise _not_kept(request_id, _REASONS[content])
    for marker in (body for body in content if len(body) < 100):
        for name in as_object(jsontext.loads(marker)).keys() & _REASONS.keys():
            raise _not_kept(request_id, _REASONS[name])
    return content


def _not_kept(request_id: str, reason: str) -> HttpError:
    return HttpError(409, "content_not_kept", f"The content of call {request_id} was not kept: {reason}.")
