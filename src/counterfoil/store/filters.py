"""Which calls are wanted, and that as SQL."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sqlalchemy import ColumnElement, Connection, Select, func, or_, select

from counterfoil.store.schema import call_kinds, request_logs, usage_records, workspaces
from counterfoil.store.search import calls_holding
from counterfoil.wire import jsontext

Condition = ColumnElement[bool]
Stretch = tuple[int, int, int]  # a grain in microseconds, or 0 for single calls; the start; the end, which is left out

_kind, _usage, _log = call_kinds.c, usage_records.c, request_logs.c
_LATEST_US = 2**62
_SEARCHED_KINDS = (_kind.model, _kind.provider, _kind.api_key_name, _kind.user_identity)
_SEARCHED_CALLS = (_usage.request_id, _usage.correlation_id, _usage.session_id, _log.endpoint, _log.error_message)


@dataclass(frozen=True)
class LogFilter:
    equal: dict[str, object] = field(default_factory=dict)  # by column name. A tuple allows any of its values
    start_us: int | None = None
    end_us: int | None = None
    lowest_status: int | None = None
    highest_status: int | None = None
    endpoint_prefix: str | None = None
    tag: str | None = None
    workspace: str | None = None
    run_id: str | None = None
    search: str | None = None
    search_bodies: bool = False
    content: str | None = None
    with_audit: bool = True

    @property
    def names_calls(self) -> bool:
        """Whether it asks for more than a kind, a path and a time can tell."""
        return bool(self.run_id or self.search or self.content or self.equal.keys() - _kind.keys())

    def kinds(self) -> Iterator[Condition]:
        """Conditions on `call_kinds`."""
        for name, value in self.equal.items():
            if name in _kind:
                yield _kind[name].in_(value) if isinstance(value, tuple) else _kind[name] == value
        if not self.with_audit:
            yield _kind.log_type != "audit"
        if self.lowest_status is not None:
            yield _kind.status_code >= self.lowest_status
        if self.highest_status is not None:
            yield _kind.status_code <= self.highest_status
        if self.workspace:
            yield _kind.workspace_id.in_(
                select(workspaces.c.id).where(workspaces.c.name == self.workspace).correlate(None)
            )
        if self.tag:
            # With commas for its brackets, a list has each tag between two commas.
            between_commas = "," + func.substr(_kind.tags, 2, func.length(_kind.tags) - 2, type_=_kind.tags.type) + ","
            yield func.replace(between_commas, f",{jsontext.dumps(self.tag).decode()},", "") != between_commas
        if self.endpoint_prefix:
            yield _kind.route.is_(None) | self.has_path(_kind.route)

    def kind_ids(self, *more: Condition) -> Select[int]:
        return select(_kind.id).where(*self.kinds(), *more).correlate(None)

    def calls(self, connection: Connection) -> Iterator[Condition]:
        """Conditions on `usage_records` and `request_logs`, apart from the time."""
        for name, value in self.equal.items():
            if name not in _kind:
                yield (_usage if name in _usage else _log)[name] == value
        if self.endpoint_prefix:
            yield self.has_path(_log.endpoint)
        if self.run_id:
            yield (_usage.correlation_id == self.run_id) | (_usage.session_id == self.run_id)
        if self.content:
            yield _usage.id.in_(calls_holding(connection, self.content))
        if text := self.search:
            places = [column.icontains(text, autoescape=True) for column in (*_SEARCHED_KINDS, *_SEARCHED_CALLS)]
            in_bodies = [_usage.id.in_(calls_holding(connection, text))] if self.search_bodies else []
            yield or_(*in_bodies, *places)

    def has_path(self, path: ColumnElement[str]) -> Condition:
        return func.substr(path, 1, len(self.endpoint_prefix or "")) == self.endpoint_prefix

    def during(self, moment: ColumnElement[int]) -> Iterator[Condition]:
        if self.start_us is not None:
            yield moment >= self.start_us
        if self.end_us is not None:
            yield moment <= self.end_us

    def stretches(self, grains: Sequence[int]) -> list[Stretch]:
        """Covers its time with the coarsest of these grains that fit. They are given from coarse to fine."""
        start = self.start_us or 0
        end = _LATEST_US // grains[0] * grains[0] if self.end_us is None else self.end_us + 1
        return list(_stretches(start, end, grains))


def _stretches(start: int, end: int, grains: Sequence[int]) -> Iterator[Stretch]:
    if start >= end:
        return
    if not grains:
        yield 0, start, end
        return
    grain, *finer = grains
    first, last = -(-start // grain) * grain, end // grain * grain
    if first < last:
        yield from _stretches(start, first, finer)
        yield grain, first, last
        yield from _stretches(last, end, finer)
    else:
        yield from _stretches(start, end, finer)
