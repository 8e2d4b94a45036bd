"""Stores and finds scores. Each is a record in the ledger. The `scores` table is an index, which `verify` checks."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Select, func, insert, select

from counterfoil.ledger.errors import Tampered
from counterfoil.records.log_types import CALL_TYPES, CORRECTION_TYPES, SCORE
from counterfoil.records.record import Record
from counterfoil.records.scores import Score, ScoreSummary, summarize, summarize_by
from counterfoil.store.jobs.rows import Job
from counterfoil.store.logs.append import append
from counterfoil.store.logs.details import DetailsCodec
from counterfoil.store.logs.filters import Condition, LogFilter
from counterfoil.store.logs.runs import Owner, RunFilter
from counterfoil.store.logs.score_filters import IS_CORRECTED, IS_IN_FORCE
from counterfoil.store.rows import in_batches
from counterfoil.store.schema import request_logs, scores, usage_records

_score, _usage, _log = scores.c, usage_records.c, request_logs.c
_FIELDS = _score[Score.__struct_fields__]
_MAX_NAMES = 100
_OWNER = ("workspace_id", "member_id", "key_id")
_CALLS = select(usage_records, *_log["user_identity", "api_key_name", "auth_method"]).select_from(
    usage_records.outerjoin(request_logs, _log.id == _usage.id)
)


class StoredScore(NamedTuple):
    """A score with its record's ids and time."""

    id: int
    request_id: str
    timestamp_us: int
    is_corrected: bool
    score: Score


def add_score(connection: Connection, record: Record, score: Score) -> None:
    (record_id,) = append(connection, [record])
    caller = record.caller
    owner = dict(zip(_OWNER, (caller.workspace_id, caller.member_id, caller.key_id or None), strict=True))
    connection.execute(insert(scores).values(id=record_id, **owner, **msgspec.structs.asdict(score)))


def find_call(connection: Connection, request_id: str, owner: Owner) -> Mapping[Any, Any] | None:
    """Return a call's usage record, with the caller's names unless its log row has expired."""
    is_call = _usage.log_type.in_(set(CALL_TYPES) - set(CORRECTION_TYPES))
    query = _CALLS.where(_usage.request_id == request_id, is_call, *(_usage[name] == owner[name] for name in owner))
    return connection.execute(query).mappings().first()


def first_call(connection: Connection, run: RunFilter) -> Mapping[Any, Any] | None:
    query = _CALLS.where(*run.conditions(), _usage.log_type.not_in(CORRECTION_TYPES))
    return connection.execute(query.order_by(_usage.id + 0).limit(1)).mappings().first()


def has_called(connection: Connection, run: RunFilter, *, is_job: bool) -> bool:
    """Return whether the owner's key itself made a call of a run. A trial's calls only borrow its submitter's key."""
    is_direct = func.coalesce(_log.auth_method, "lease" if is_job else "api_key") != "lease"
    query = _CALLS.where(*run.conditions(), _usage.log_type.not_in(CORRECTION_TYPES), is_direct)
    return connection.execute(query.limit(1)).first() is not None


def newest_scores(
    connection: Connection, filters: LogFilter, limit: int, *, before_id: int | None, history: bool, **equal: object
) -> list[StoredScore]:
    """Return the scores whose records match a filter, and whose own fields equal the given values."""
    conditions = [(_usage.kind_id + 0).in_(filters.kind_ids()), *filters.calls(connection), *_matching(equal)]
    conditions += [] if history else [IS_IN_FORCE | (_score.name == "")]
    conditions += [_score.id < before_id] if before_id else []
    query = select(*_usage["id", "request_id", "timestamp_us"], IS_CORRECTED, *_FIELDS).select_from(scores)
    query = query.join(usage_records, _usage.id == _score.id).where(*conditions).order_by(_score.id.desc())
    return [StoredScore(*row[:3], bool(row[3]), Score(*row[4:])) for row in connection.execute(query.limit(limit))]


def call_scores(connection: Connection, request_ids: Collection[str]) -> dict[str, dict[str, ScoreSummary]]:
    """Return the scores of those calls that have any, by request id."""
    batches = in_batches(request_ids)
    found = (score for batch in batches for score in _read(connection, _score.request_id.in_(batch)))
    return summarize_by(found, "request_id")


def run_scores(connection: Connection, run_id: str, owner: Owner) -> dict[str, ScoreSummary]:
    """Return the scores of a run, including those of its trials."""
    return summarize(_read(connection, *_matching({"request_id": "", "run_id": run_id, **owner})))


def job_scores(connection: Connection, job: Job, with_reruns: Collection[str]) -> dict[str, ScoreSummary]:
    """Return the scores of a job itself, and of the trials of all the jobs in `with_reruns`."""
    is_its_own = (_score.run_id == job.id) & (_score.key_id == job.key_id)
    found = _read(
        connection, _score.request_id == "", _score.run_id.in_(with_reruns), is_its_own | (_score.trial != "")
    )
    return summarize(found)


def trial_scores(connection: Connection, job_id: str) -> dict[str, dict[str, ScoreSummary]]:
    """Return the scores of those trials of a job that have any, by trial id."""
    found = _read(connection, _score.request_id == "", _score.run_id == job_id, _score.trial != "")
    return summarize_by(found, "trial")


def jobs_with_trial_scores(names: Collection[str], owner: Owner) -> Select[str]:
    """Select the ids of the jobs in which a trial has a score with one of these names."""
    return select(_score.run_id).where(_score.name.in_(names), _score.trial != "", *_matching(owner)).distinct()


def numeric_names(connection: Connection, owner: Owner) -> list[str]:
    """Return the names by which runs can be sorted."""
    query: Select[str] = select(_score.name).where(_score.value.is_not(None), *_matching({"request_id": "", **owner}))
    return list(connection.scalars(query.distinct().order_by(_score.name).limit(_MAX_NAMES)))


def _read(connection: Connection, *conditions: Condition) -> Iterator[Score]:
    return (Score(*row) for row in connection.execute(select(*_FIELDS).where(*conditions).order_by(_score.id)))


def _matching(equal: Mapping[str, object]) -> list[Condition]:
    return [_score[name] == value for name, value in equal.items()]


def check_scores(connection: Connection) -> None:
    """Raise `Tampered` unless the index has exactly the scores that the ledger has."""
    query = select(_score.id, _log.details, *_usage[_OWNER], *_score[_OWNER], *_FIELDS).select_from(
        scores.outerjoin(usage_records, _usage.id == _score.id).outerjoin(request_logs, _log.id == _score.id)
    )
    codec, indexed = DetailsCodec(), 0
    for record_id, details, *values in connection.execute(query.execution_options(yield_per=500)):
        logged = details and codec.details(details).metadata.get(SCORE)
        if values[:3] != values[3:6] or logged != msgspec.to_builtins(Score(*values[6:])):
            raise Tampered(f"The row of scores with the id {record_id} does not fit its record.")
        indexed += 1
    is_score = _log.kind_id.in_(LogFilter({"log_type": SCORE}).kind_ids())
    if connection.scalar(select(func.count()).where(is_score)) != indexed:
        raise Tampered("A score is missing from the table of scores.")
