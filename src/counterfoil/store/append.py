"""The one way that records enter the database."""

import socket
from collections import Counter
from collections.abc import Sequence

from sqlalchemy import Connection, select

from counterfoil import __version__
from counterfoil.clock import DAY_US
from counterfoil.records.record import Record
from counterfoil.store.content import add_content
from counterfoil.store.database import advance, lock_records
from counterfoil.store.details import Details, DetailsCodec
from counterfoil.store.kinds import Kind, add_kinds
from counterfoil.store.rows import Row, add_to_rows, insert_rows
from counterfoil.store.schema import log_counts, request_logs, stored_objects, usage_records
from counterfoil.store.spend import add_spend
from counterfoil.store.totals import add_totals
from counterfoil.usage import Usage


def append(connection: Connection, records: Sequence[Record]) -> list[Record]:
    """Writes the records that are not there yet, and returns them. Ids are given in the order of commit."""
    last_id = lock_records(connection)
    unwritten = {record.request_id: record for record in records}
    request_id = usage_records.c.request_id
    for written in connection.scalars(select(request_id).where(request_id.in_(unwritten))).all():
        del unwritten[written]
    if not (new := list(unwritten.values())):
        return new
    advance(connection, "records", by=len(new))

    numbers = range(last_id + 1, last_id + 1 + len(new))
    host = socket.gethostname()
    details = DetailsCodec().pack_all([_details(record, host) for record in new])
    kinds = list(map(Kind.of, new))
    id_of = add_kinds(connection, kinds)
    kind_ids = [id_of[kind] for kind in kinds]
    insert_rows(connection, usage_records, list(map(_usage_row, numbers, new, kinds, kind_ids)))
    insert_rows(connection, request_logs, list(map(_log_row, numbers, new, kind_ids, details)))
    per_day = Counter(zip((record.timestamp_us // DAY_US * DAY_US for record in new), kind_ids, strict=True))
    add_to_rows(connection, log_counts, [(*place, calls) for place, calls in per_day.items()])
    add_content(connection, zip(numbers, new, strict=True))
    insert_rows(
        connection,
        stored_objects,
        [(object_id, record.caller.key_id, record.provider) for record in new for object_id in record.stored_ids],
        ending="ON CONFLICT DO NOTHING",
    )
    add_spend(connection, new)
    add_totals(connection, zip(new, kinds, strict=True), id_of)
    return new


def _usage_row(number: int, record: Record, kind: Kind, kind_id: int) -> Row:
    caller, labels, usage, cost = record.caller, record.labels, record.usage or Usage(), record.cost
    return (
        number,
        record.request_id,
        record.timestamp_us,
        record.log_type,
        caller.workspace_id,
        caller.member_id,
        caller.key_id or None,
        kind.tags,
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
        record.attempts[-1].provider_request_id if record.attempts else None,
        kind_id,
    )


def _log_row(number: int, record: Record, kind_id: int, details: bytes) -> Row:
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
        record.timestamp_us,
        kind_id,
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
