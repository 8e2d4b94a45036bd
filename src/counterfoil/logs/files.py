"""The log and the usage of a run that is kept in files, in the shapes that a server gives."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any

from counterfoil.core.clock import DAY_US, HOUR_US
from counterfoil.core.ids import ULID_LENGTH
from counterfoil.logs.query import LogQuery
from counterfoil.logs.rows import full_row, list_item
from counterfoil.logs.service import no_such_row
from counterfoil.pricing.cost import CostSource
from counterfoil.records.captured import CapturedCall, CapturedRun
from counterfoil.records.record import Record
from counterfoil.store.content.blobs import Content
from counterfoil.store.logs.append import as_stored_row, build_details
from counterfoil.store.logs.filters import LogFilter
from counterfoil.store.schema import SUMS
from counterfoil.store.usage.reports import UsageGroup
from counterfoil.store.usage.totals import record_sums
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

# By the names of filters' columns and of groups. A file has no members, keys, tags or workspaces.
_FACTS: MappingProxyType[str, Callable[[Record], Any]] = MappingProxyType(
    {
        "log_type": lambda record: record.log_type,
        "outcome": lambda record: record.outcome,
        "model": lambda record: record.model,
        "provider": lambda record: record.provider,
        "correlation_id": lambda record: record.labels.correlation_id,
        **dict.fromkeys(("session", "session_id"), lambda record: record.labels.session_id),
        **dict.fromkeys(("agent", "agent_id"), lambda record: record.labels.agent_id),
        **dict.fromkeys(("day", "month"), lambda record: record.timestamp_us // DAY_US * DAY_US),
        "hour": lambda record: record.timestamp_us // HOUR_US * HOUR_US,
        "run": lambda record: (
            record.labels.session_id
            if record.request_id[:ULID_LENGTH] == record.labels.correlation_id
            else record.labels.correlation_id
        ),
    }
)


class FileLog:
    def __init__(self, run: CapturedRun) -> None:
        self._calls = run.calls

    def newest(self, query: LogQuery, limit: int) -> list[JsonObject]:
        by_time = sorted(
            enumerate(self._calls, 1), key=lambda pair: (pair[1].record.timestamp_us, pair[0]), reverse=True
        )
        wanted = query.as_filter()
        found = islice(((number, call.record) for number, call in by_time if _matches(wanted, call)), limit)
        return [list_item(as_stored_row(number, record), build_details(record, "")) for number, record in found]

    def row(self, request_id: str) -> JsonObject:
        for number, call in enumerate(self._calls, 1):
            if call.record.request_id == request_id:
                content = Content(call.request(), call.unstreamed_response())
                return full_row(as_stored_row(number, call.record), build_details(call.record, ""), content) | {
                    "cache_miss": None
                }
        raise no_such_row()

    def parts(self, wanted: LogFilter, by: Sequence[str]) -> Iterator[UsageGroup]:
        facts: list[Callable[[Record], Any]] = [_FACTS.get(name, lambda _: None) for name in by]
        groups: defaultdict[tuple[CostSource, tuple[Any, ...]], list[Record]] = defaultdict(list)
        for call in self._calls:
            if call.record.log_type != "web_search" and _matches(wanted, call):
                groups[call.record.cost.source, tuple([fact(call.record) for fact in facts])].append(call.record)
        for (source, group), records in groups.items():
            sums = dict(zip(SUMS, map(sum, zip(*map(record_sums, records), strict=True)), strict=True))
            good = [record for record in records if record.outcome == "success"]
            took = " ".join([str(record.response_time_ms) for record in good if record.response_time_ms])
            yield UsageGroup(
                group, source, len(good), sums, took, " ".join([str(each.ttft_ms) for each in good if each.ttft_ms])
            )


def _matches(wanted: LogFilter, call: CapturedCall) -> bool:
    record = call.record
    for name, value in wanted.equal.items():
        if name not in _FACTS or _FACTS[name](record) != value:
            return False
    return (
        not (wanted.tag or wanted.workspace)
        and (wanted.start_us is None or wanted.start_us <= record.timestamp_us)
        and (wanted.end_us is None or record.timestamp_us <= wanted.end_us)
        and (wanted.lowest_status or 0) <= record.status_code <= (wanted.highest_status or 999)
        and record.endpoint.startswith(wanted.endpoint_prefix or "")
        and (not wanted.run_id or wanted.run_id in (record.labels.correlation_id, record.labels.session_id))
        and (not wanted.content or _holds(call, wanted.content))
        and (not wanted.search or _is_named(record, wanted.search) or _holds(call, wanted.search))
    )


def _is_named(record: Record, text: str) -> bool:
    names = record.request_id, record.labels.session_id, record.model, record.provider, record.error_message
    return any(text.lower() in name.lower() for name in (*names, record.labels.correlation_id, record.endpoint) if name)


def _holds(call: CapturedCall, words: str) -> bool:
    text = jsontext.as_json([jsontext.loads(call.request()), jsontext.loads(call.unstreamed_response())]).lower()
    return all(word in text for word in words.lower().split())
