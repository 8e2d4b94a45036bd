"""The one way that records enter the database."""

import socket
from collections.abc import Sequence

from sqlalchemy import Connection, select

from counterfoil import __version__
from counterfoil.records.record import Record
from counterfoil.store.database import advance
from counterfoil.store.details import Details, DetailsCodec
from counterfoil.store.rows import Row, insert_rows
from counterfoil.store.schema import bodies, request_logs, stored_objects, usage_records
from counterfoil.store.spend import add_spend
from counterfoil.usage import Usage
from counterfoil.wire import jsontext


def append(connection: Connection, records: Sequence[Record]) -> list[Record]:
    """Writes the records that are not there yet, and returns them. Ids are given in the order of commit."""
    last_id = advance(connection, "records", by=0)
    unwritten = {record.request_id: record for record in records}
    request_id = usage_records.c.request_id
    for written in connection.scalars(select(request_id).where(request_id.in_(unwritten))).all():
        del unwritten[written]
    if not (new := list(unwritten.values())):
        return new
    advance(connection, "records", by=len(new))

    numbered = list(enumerate(new, last_id + 1))
    host = socket.gethostname()
    details = DetailsCodec().pack_all([_details(record, host) for record in new])
    insert_rows(connection, usage_records, [_usage_row(*pair) for pair in numbered])
    insert_rows(
        connection, request_logs, [_log_row(*pair, packed) for pair, packed in zip(numbered, details, strict=True)]
    )
    insert_rows(
        connection,
        bodies,
        [
            (number, record.request_body.decode(errors="replace"), record.response_body.decode(errors="replace"))
            for number, record in numbered
            if record.request_body is not None and record.response_body is not None
        ],
    )
    insert_rows(
        connection,
        stored_objects,
        [(object_id, record.caller.key_id, record.provider) for record in new for object_id in record.stored_ids],
        ending="ON CONFLICT DO NOTHING",
    )
    add_spend(connection, new)
    return new


def _usage_row(number: int, record: Record) -> Row:
    caller, labels, usage, cost = record.caller, record.labels, record.usage or Usage(), record.cost
    return (
        number,
        record.request_id,
        record.timestamp_us,
        record.log_type,
        caller.workspace_id,
        caller.member_id,
        caller.key_id or None,
        jsontext.dumps(caller.tags).decode() if caller.tags else None,
        labels.correlation_id,
        labels.session_id,
        labels.agent_id,
        record.model,
        record.provider,
        record.status_code,
        record.outcome,
        record.response_time_ms,
        record.ttft_ms,
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
        usage.audio_input_tokens,
        usage.audio_output_tokens,
        cost.amount,
        cost.source,
        cost.cache_savings,
    )


def _log_row(number: int, record: Record, details: bytes) -> Row:
    return (
        number,
        record.method,
        record.endpoint,
        record.caller.member_name,
        record.caller.key_name,
        record.caller.auth_method,
        record.client_ip,
        record.labels.trace_id,
        record.parent_request_id,
        record.error_message,
        details,
    )


def _details(record: Record, host: str) -> Details:
    return Details(
        host,
        __version__,
        record.attempts,
        record.metadata,
        record.request_headers,
        record.response_headers,
        record.error_stack_trace,
        record.event,
    )
