"""One run that a caller may see: a job, or the calls that share a correlation id or a session.

The runs of calls that a caller may see. Jobs are listed by themselves.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from counterfoil.access import scope
from counterfoil.access.context import ServiceContext
from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError
from counterfoil.runs.status import Phase, phases_of, status_of
from counterfoil.runs.timelines.steps import Step, steps_from
from counterfoil.store.access.directory import read_directory
from counterfoil.store.database import Connection
from counterfoil.store.jobs.rows import events_of, find_job, newest_jobs
from counterfoil.store.logs.runs import (
    RunFilter,
    RunRef,
    Totals,
    newest_runs,
    newest_totals,
    runs_starting,
    totals,
    totals_by_agent,
)
from counterfoil.wire.jsontext import JsonObject

_MAX_AGENTS = 50
_MAX_JOBS = 20
_QUIET_US = 600_000_000  # nothing says that a run of calls is over, but this much silence


@dataclass(frozen=True)
class Run:
    id: str
    agent_id: str | None  # the one that the totals and the steps are narrowed to
    totals: Totals
    agents: dict[str | None, Totals]
    job: JsonObject | None  # its status
    phases: list[Phase]
    is_cancelled: bool
    job_ids: list[str]  # of the jobs that have its id for their correlation id
    state: str  # differs once there is something new to show
    steps: list[Step]

    @property
    def is_live(self) -> bool:
        return self.job["finished_at"] is None if self.job else now_us() - self.totals.ended_us < _QUIET_US

    @property
    def has_more_agents(self) -> bool:
        return len(self.agents) == _MAX_AGENTS

    @property
    def next_start(self) -> int | None:
        """Of the page after these steps."""
        shown = self.steps[-1].so_far.calls if self.steps else self.totals.calls
        return shown if shown < self.totals.calls else None


def read_run(
    context: ServiceContext, run_id: str, agent_id: str | None, start: int | None, known_state: str | None = None
) -> Run:
    """It has no steps without a `start`, or if it is still in the known state."""
    with context.database.snapshot() as connection:
        run, wanted = _outline(connection, RunFilter(run_id, scope.own(context.caller), agent_id))
        if start is None or run.state == known_state:
            return run
        return replace(run, steps=steps_from(connection, wanted, start))


def _outline(connection: Connection, wanted: RunFilter) -> tuple[Run, RunFilter]:
    jobs, _ = newest_jobs(connection, _MAX_JOBS, 0, correlation_id=wanted.run_id, **wanted.owner)
    status, phases = None, []
    if job := find_job(connection, id=wanted.run_id, **wanted.owner):
        # Anyone can name a session, so the key must be the submitter's too.
        wanted = replace(wanted, owner={"key_id": job.key_id})
        status = status_of(connection, job)
        phases = phases_of(status, events_of(connection, job.id))
    agents = totals_by_agent(connection, replace(wanted, agent_id=None), _MAX_AGENTS)
    if not (job or jobs or agents):
        raise HttpError(404, "run_not_found", "No job has that id, and no call that correlation id or session id.")
    total = totals(connection, wanted)
    is_cancelled = bool(job and job.cancelled_us)
    state = f"{total.calls}.{job.last_event if job else 0}.{is_cancelled:d}"
    job_ids = [each.id for each in jobs]
    return Run(wanted.run_id, wanted.agent_id, total, agents, status, phases, is_cancelled, job_ids, state, []), wanted


PAGE = 25
CALLS_SEARCHED = 5_000  # for one page
CALLS_SUMMED = 2_000  # of each run
_END_OF_TIME = 2**62


class RunSummary(NamedTuple):
    id: str
    is_session: bool
    totals: Totals
    member: str | None


class Listing(NamedTuple):
    runs: list[RunSummary]
    older: int | None = None  # the `before_us` of the next page


def newest(context: ServiceContext, before_us: int | None = None) -> Listing:
    """By the time of their last calls."""
    with context.database.read() as connection:
        owner = scope.own(context.caller)
        found, next_us = newest_runs(connection, owner, before_us or _END_OF_TIME, CALLS_SEARCHED, PAGE + 1)
    if len(found) > PAGE:
        next_us = found[PAGE].last_us
    if next_us is None:
        return Listing(_summed(context, found))
    # The next page starts with that very moment, so runs that share it stay together.
    return Listing(_summed(context, [run for run in found if run.last_us > next_us]), next_us + 1)


def starting_with(context: ServiceContext, text: str) -> Listing:
    with context.database.read() as connection:
        found = {
            run.run_id: run for run in runs_starting(connection, scope.own(context.caller), text, CALLS_SEARCHED, PAGE)
        }
    return Listing(_summed(context, sorted(found.values())[:PAGE]))


def _summed(context: ServiceContext, found: list[RunRef]) -> list[RunSummary]:
    with context.database.read() as connection:
        names: dict[int | None, str] = {each.id: each.name for each in read_directory(connection).members.values()}
        sums = [newest_totals(connection, run, scope.own(context.caller), CALLS_SUMMED) for run in found]
    return [
        RunSummary(run.run_id, run.column == "session_id", total, names.get(total.member_id))
        for run, total in zip(found, sums, strict=True)
    ]
