"""Lists the runs of calls that a caller may see. Jobs have a listing of their own."""

from typing import NamedTuple

from counterfoil.access.context import ServiceContext, own
from counterfoil.records.log_types import CALL_TYPES
from counterfoil.store.access.directory import NO_KEYS, read_access_snapshot
from counterfoil.store.logs.filters import LogFilter
from counterfoil.store.logs.gaps import Gap, gap_in_logs, gap_in_usage
from counterfoil.store.logs.runs import RunRef, Totals, newest_runs, newest_totals, runs_starting

PAGE = 25
CALLS_SEARCHED = 5_000  # for one page
CALLS_SUMMED = 2_000  # for each run
_END_OF_TIME = 2**62


class RunSummary(NamedTuple):
    """One row in a list of runs."""

    id: str
    workspace: str
    is_session: bool
    totals: Totals
    member: str | None
    is_incomplete: bool  # whether retention has taken some of its calls


class Listing(NamedTuple):
    """One page of runs."""

    runs: list[RunSummary]
    older: int | None = None  # the `before_us` of the next page
    gap: Gap | None = None  # set on the last page if older runs have expired


def newest(context: ServiceContext, before_us: int | None = None) -> Listing:
    """Return a page of runs, ordered by the time of their last call."""
    with context.database.read() as connection:
        owner = own(context.caller)
        found, next_us = newest_runs(connection, owner, before_us or _END_OF_TIME, CALLS_SEARCHED, PAGE + 1)
    if len(found) > PAGE:
        next_us = found[PAGE].last_us
    if next_us is None:
        with context.database.read() as connection:
            gap = gap_in_logs(connection, LogFilter({"log_type": CALL_TYPES, **owner}))
        return Listing(_summarize(context, found), gap=gap)
    # The next page starts at exactly that time, so runs that share it stay together.
    return Listing(_summarize(context, [run for run in found if run.last_us > next_us]), next_us + 1)


def starting_with(context: ServiceContext, text: str) -> Listing:
    with context.database.read() as connection:
        runs = runs_starting(connection, own(context.caller), text, CALLS_SEARCHED, PAGE)
        found = {(run.run_id, run.workspace_id): run for run in runs}
    return Listing(_summarize(context, sorted(found.values())[:PAGE]))


def _summarize(context: ServiceContext, found: list[RunRef]) -> list[RunSummary]:
    with context.database.read() as connection:
        snapshot = read_access_snapshot(connection, NO_KEYS)
        names: dict[int | None, str] = {each.id: each.name for each in snapshot.members.values()}
        sums = [newest_totals(connection, run, own(context.caller), CALLS_SUMMED) for run in found]
        calls = {"log_type": CALL_TYPES, **own(context.caller)}
        gaps = [
            gap_in_usage(connection, LogFilter(calls | {run.column: run.run_id, "workspace_id": run.workspace_id}))
            for run in found
        ]
    return [
        RunSummary(
            run.run_id,
            snapshot.workspaces[run.workspace_id].name,
            run.column == "session_id",
            total,
            names.get(total.member_id),
            gap is not None,
        )
        for run, total, gap in zip(found, sums, gaps, strict=True)
    ]
