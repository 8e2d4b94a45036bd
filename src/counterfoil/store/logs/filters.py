"""Translates a filter on the log into SQL conditions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo

from sqlalchemy import Column, ColumnElement, Connection, FromClause, Select, case, false, func, or_, select, union

from counterfoil.core.ids import ULID_LENGTH
from counterfoil.records.log_types import COST_TRANSFER, LOG_TYPES
from counterfoil.records.scores import ScoreFilter
from counterfoil.store.access.schema import workspaces
from counterfoil.store.content.search import calls_containing
from counterfoil.store.database import is_sqlite
from counterfoil.store.logs.dimensions import CALLER_COLUMNS, UNLISTED_TAGS
from counterfoil.store.logs.key_names import is_of_key
from counterfoil.store.logs.score_filters import scored
from counterfoil.store.schema import call_kinds, log_keywords, request_logs, scores, sdk_records, usage_records
from counterfoil.store.summaries import blocks
from counterfoil.wire import jsontext

Condition = ColumnElement[bool]
TimeRange = tuple[int, int, int]  # a grain in microseconds, or 0 for single calls; the start; the exclusive end

_kind, _usage, _log = call_kinds.c, usage_records.c, request_logs.c
_LATEST_US = 2**62
FIRST_REPRICE = ":reprice-1"  # after a call's request id, that of the adjustment which first prices it
_SEARCHED_NAMES = _kind["model", "provider", "api_key_name", "user_identity", "route"]
SEARCHED_IDS = tuple(_usage["request_id", "correlation_id", "session_id"])
SEARCHED_TEXTS = tuple(_log["endpoint", "error_message"])
# The calls of any other kind have its route as their endpoint, and no error.
KINDS_WITH_OWN_TEXT = select(_kind.id).where(_kind.route.is_(None) | (_kind.outcome != "success")).correlate(None)
_FEW_RECORDS = 0.05  # of the log. Beyond this share, it is quicker to start from the kinds than from the ids


def has_default_correlation_id(calls: FromClause) -> Condition:
    """Match the calls that sent no correlation id, and so were given their request id as one."""
    return func.substr(calls.c.request_id, 1, ULID_LENGTH) == calls.c.correlation_id


RUN_ID = case((has_default_correlation_id(usage_records), _usage.session_id), else_=_usage.correlation_id)


@dataclass(frozen=True)
class LogFilter:
    """The conditions that select log rows. All of them must hold."""

    equal: dict[str, object] = field(default_factory=dict)  # by column name. A tuple allows any of its values
    start_us: int | None = None
    end_us: int | None = None
    lowest_status: int | None = None
    highest_status: int | None = None
    endpoint_prefix: str | None = None
    zone: tzinfo = UTC  # of the hours, days and months that usage is grouped by
    tag: str | None = None
    tags_listed: bool | None = None  # selects the kinds that list their calls' tags, or those that do not
    workspace: str | None = None
    run_id: str | None = None
    search: str | None = None
    search_bodies: bool = False
    scans_after_id: int | None = None  # `search` scans no earlier row, and matches those only by a complete id
    candidates: blocks.Candidates | None = None  # where `search` may match, if that is known already
    named: str | None = None  # text in one of the names that a kind has
    content: str | None = None
    of_sdk_record: dict[str, str] = field(default_factory=dict)  # by the columns of `sdk_records`
    score: ScoreFilter | None = None
    after_id: int | None = None
    ids: blocks.Range | None = None
    among_ids: tuple[int, int] | None = None  # limits the scans of a search to this inclusive range of ids
    prices_closed_month: bool = False  # only the adjustments that give a closed month's calls a price
    corrects_before_us: int | None = None  # narrows `prices_closed_month` to the calls from before this time
    with_restricted: bool = True  # the log types that only admins and auditors may read
    with_non_calls: bool = True  # the other log types that are not calls
    with_transfers: bool = True  # cost transfers, which add up to nothing unless a provider is named

    @property
    def names_calls(self) -> bool:
        """Whether it has conditions beyond the kind, the path and the time, which totals cannot answer."""
        needs_tags = self.tag and not self.tags_listed
        of_records = (
            self.run_id,
            self.search,
            self.content,
            self.score,
            self.after_id is not None,
            self.ids,
            self.prices_closed_month,
            self.wants_unpriced,
        )
        return bool(needs_tags or any(of_records) or self.equal.keys() - _kind.keys())

    @property
    def wants_unpriced(self) -> bool:
        """Whether it selects calls of unknown cost, which leaves out those that were priced by the period's end."""
        return self.equal.get("cost_source") == "unknown"

    @property
    def needs_log_rows(self) -> bool:
        """Whether it has conditions on columns that usage records lack."""
        return bool(self.endpoint_prefix or self.of_sdk_record or "trace_id" in self.equal)

    @property
    def names_callers(self) -> bool:
        return bool(self.tag or self.equal.keys() & CALLER_COLUMNS)

    @property
    def words(self) -> list[str]:
        """The texts that it looks for in bodies."""
        return [text for text in (self.content, self.search if self.search_bodies else None) if text]

    def halves(self) -> list["LogFilter"]:
        """Split a search into two filters with no call in common: matches in a kind's names, and all other matches."""
        return [replace(self, search=None, named=self.search), self] if self.search else [self]

    def with_candidates(self, connection: Connection) -> "LogFilter":
        """Find where a search may match, so that several queries with this filter need not each do so."""
        return replace(self, candidates=self._candidates(connection, self.search)) if self.search else self

    def _candidates(self, connection: Connection, text: str) -> blocks.Candidates:
        after_id = max(self.after_id or 0, 0 if _may_be_providers_id(text) else self.scans_after_id or 0)
        names = [column.name for column in searched_ids(text)]
        return self.candidates or blocks.candidates(connection, text, names, self.start_us, self.end_us, after_id)

    def has_unlisted_tags(self, connection: Connection) -> bool:
        """Tell whether it may match calls whose tags are only in their usage records."""
        return connection.scalar(replace(self, search=None, tags_listed=False).kind_ids().limit(1)) is not None

    def kinds(self) -> Iterator[Condition]:
        """Yield the conditions on `call_kinds`."""
        for name, value in self.equal.items():
            if name == "api_key_name":
                yield is_of_key(str(value))
            elif name in _kind:
                yield _kind[name].in_(value) if isinstance(value, tuple) else _kind[name] == value
        for spec in LOG_TYPES.values():
            if not (self.with_restricted if spec.is_restricted else spec.is_call or self.with_non_calls):
                yield _kind.log_type != spec.name
        if not self.with_transfers:
            yield _kind.log_type != COST_TRANSFER
        if self.lowest_status is not None:
            yield _kind.status_code >= self.lowest_status
        if self.highest_status is not None:
            yield _kind.status_code <= self.highest_status
        if self.workspace:
            workspace = select(workspaces.c.id).where(workspaces.c.name == self.workspace).correlate(None)
            yield _kind.workspace_id.in_(workspace)
        if self.tag:
            yield _has_tag(_kind.tags, self.tag) | (_kind.tags == UNLISTED_TAGS)
        if self.tags_listed is not None:
            yield _kind.tags.is_distinct_from(UNLISTED_TAGS) if self.tags_listed else _kind.tags == UNLISTED_TAGS
        if self.named:
            yield _has_name(self.named)
        if self.search:
            yield ~_has_name(self.search)
        if self.endpoint_prefix:
            yield _kind.route.is_(None) | self.has_path(_kind.route)

    def kind_ids(self, *more: Condition) -> Select[int]:
        return select(_kind.id).where(*self.kinds(), *more).correlate(None)

    def calls(self, connection: Connection) -> Iterator[Condition]:
        """Yield the conditions on `usage_records` and `request_logs`, except for the time."""
        for name, value in self.equal.items():
            if name not in _kind:
                yield (_usage if name in _usage else _log)[name] == value
        if self.endpoint_prefix:
            yield self.has_path(_log.endpoint)
        if self.tag and not self.tags_listed:
            yield _has_tag(_usage.tags, self.tag)
        if self.run_id:
            yield (_usage.correlation_id == self.run_id) | (_usage.session_id == self.run_id)
        if self.content:
            yield _usage.id.in_(calls_containing(connection, self.content, self.among_ids))
        if self.score:
            yield _usage.request_id.in_(scored(self.score, scores.c.request_id))
        if self.wants_unpriced:
            later = usage_records.alias("later").c
            is_in_time = later.timestamp_us <= (self.end_us or _LATEST_US)
            yield ~select(later.id).where(later.request_id == _usage.request_id + FIRST_REPRICE, is_in_time).exists()
        if self.of_sdk_record:
            fields = (sdk_records.c[name] == value for name, value in self.of_sdk_record.items())
            yield select(sdk_records.c.id).where(sdk_records.c.id == _log.id, *fields).exists()
        if self.prices_closed_month:
            yield (_usage.corrects_us + 0 < _usage.timestamp_us) & (_usage.priced_calls > 0)
        if self.corrects_before_us is not None:
            yield _usage.corrects_us + 0 < self.corrects_before_us
        if self.after_id is not None:
            yield _usage.id > self.after_id
        if self.ids:
            yield _usage.id.between(*self.ids)
        if self.search:
            yield _usage.id.in_(union(*self._search_queries(connection, self.search)))

    def _search_queries(self, connection: Connection, text: str) -> Iterator[Select[int]]:
        """Yield a query for each place where the text may be."""
        where = self._candidates(connection, text)
        where = where.among(blocks.blocks_in([self.among_ids])) if self.among_ids else where
        last_unread = max(self.after_id or 0, self.scans_after_id or 0)

        def containing(*columns: Column[str], after_id: int | None = last_unread) -> Select[int]:
            call_id = columns[0].table.c.id
            query = select(call_id).where(has_text(connection, columns, text)).correlate(None)
            query = query.where(call_id.between(*self.among_ids)) if self.among_ids else query
            return query.where(call_id > after_id) if after_id else query

        def equal_to(column: Column[str]) -> Select[int]:
            query = select(column.table.c.id).where(column == text).correlate(None)
            return query.where(column.table.c.id > self.after_id) if self.after_id else query

        yield from map(equal_to, (_log.trace_id, *_usage["agent_id", "end_user"]))
        if self.scans_after_id:
            yield from map(equal_to, SEARCHED_IDS)
        may_have_id = blocks.within(_usage.id, where.for_ids) & (_usage.kind_id + 0).in_(self.kind_ids())
        yield containing(*searched_ids(text)).where(may_have_id)
        if self.scans_after_id and _may_be_providers_id(text):
            yield equal_to(_usage.provider_request_id).where(may_have_id)
        yield containing(log_keywords.c.words, after_id=self.after_id)
        are_few = sum(last - first for first, last in where.for_errors) < _FEW_RECORDS * where.last_id
        log_id, kind_id = (_log.id, _log.kind_id + 0) if are_few else (_log.id + 0, _log.kind_id)
        yield containing(*SEARCHED_TEXTS).where(
            blocks.within(log_id, where.for_errors), kind_id.in_(KINDS_WITH_OWN_TEXT)
        )
        if self.search_bodies:
            yield calls_containing(connection, text, self.among_ids)

    def has_path(self, path: ColumnElement[str]) -> Condition:
        # Without `coalesce`, PostgreSQL expects so few matches that it scans the whole log for one page.
        return func.coalesce(func.substr(path, 1, len(self.endpoint_prefix or "")) == self.endpoint_prefix, false())

    def during(self, moment: ColumnElement[int]) -> Iterator[Condition]:
        if self.start_us is not None:
            yield moment >= self.start_us
        if self.end_us is not None:
            yield moment <= self.end_us

    def time_ranges(self, grains: Sequence[int]) -> list[TimeRange]:
        """Cover the period with the coarsest grains that fit. `grains` are in microseconds, from coarse to fine."""
        start = self.start_us or 0
        end = _LATEST_US // grains[0] * grains[0] if self.end_us is None else self.end_us + 1
        return list(_time_ranges(start, end, grains))


def searched_ids(text: str) -> tuple[Column[str], ...]:
    """Return the ids of which a text may be a part."""
    return (*SEARCHED_IDS, _usage.provider_request_id) if _may_be_providers_id(text) else SEARCHED_IDS


def has_text(connection: Connection, columns: Sequence[Column[str]], text: str) -> Condition:
    # SQLite's LIKE ignores case by itself, and ten times faster than with lower().
    tests = [each.contains if is_sqlite(connection) else each.icontains for each in columns]
    return or_(*(test(text, autoescape=True) for test in tests))


def _may_be_providers_id(text: str) -> bool:
    """A plain word, such as `req`, would match the provider's request id of every call."""
    return not (text.isalpha() or " " in text)


def _has_tag(tags: Column[str], tag: str) -> Condition:
    # With commas for its brackets, a list has each tag between two commas.
    between_commas = "," + func.substr(tags, 2, func.length(tags) - 2, type_=tags.type) + ","
    return func.replace(between_commas, f",{jsontext.as_json(tag)},", "") != between_commas


def _has_name(text: str) -> Condition:
    return or_(*(func.coalesce(name, "").icontains(text, autoescape=True) for name in _SEARCHED_NAMES))


def _time_ranges(start: int, end: int, grains: Sequence[int]) -> Iterator[TimeRange]:
    if start >= end:
        return
    if not grains:
        yield 0, start, end
        return
    grain, *finer = grains
    first, last = -(-start // grain) * grain, end // grain * grain
    if first < last:
        yield from _time_ranges(start, first, finer)
        yield grain, first, last
        yield from _time_ranges(last, end, finer)
    else:
        yield from _time_ranges(start, end, finer)
