"""The trials of a job: every attempt of every agent at every task.

A trial's key, and what the trial did with it.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from counterfoil.access.secrets import hash_key, new_key
from counterfoil.core.clock import now_us
from counterfoil.runs import status as history
from counterfoil.runs.context import WorkerContext
from counterfoil.runs.errors import WORKER_LOST, JobHandoff, RunError, as_run_error
from counterfoil.runs.harbor.trial import Outcome, Trial
from counterfoil.runs.lease import LEASE_US, JobLease
from counterfoil.runs.publishing import ArtifactPublisher
from counterfoil.runs.schemas import MAX_TRIALS
from counterfoil.runs.spec import JobSpec
from counterfoil.store.database import Connection
from counterfoil.store.jobs.rows import TrialRow, add_trials, read_trials, save_trial
from counterfoil.store.jobs.trial_keys import Lease, add_lease, end_leases, read_job_calls
from counterfoil.tracing.spans import TrialTrace

_INTERRUPTED = "Its worker stopped after it had called a model, so it was not run again. A rerun of the job does that."


class Trials:
    def __init__(self, worker: WorkerContext, claim: JobLease, publishing: ArtifactPublisher) -> None:
        self._worker = worker
        self._claim = claim
        self._publishing = publishing
        self._count = len(self._rows())

    def plan(self, order: JobSpec, tasks: Sequence[str]) -> None:
        if self._count:
            return
        if (wanted := len(order.only) or len(tasks) * len(order.agents) * order.attempts) > MAX_TRIALS:
            raise RunError("TooManyTrials", f"It would have {wanted:,} trials, and a job may have {MAX_TRIALS:,}.")
        # Agents take turns, so that a total cap which runs out has treated them alike.
        agents, rounds = {agent.name: agent for agent in order.agents}, range(1, order.attempts + 1)
        places = order.only or [(task, name, attempt) for attempt, task, name in product(rounds, tasks, agents)]
        rows = [
            TrialRow(self._claim.job.id, number, name, agents[name].harbor_agent, agents[name].model, task, attempt)
            for number, (task, name, attempt) in enumerate(places, 1)
        ]
        self._claim.write(lambda connection: add_trials(connection, rows))
        self._count = len(rows)

    def recover(self) -> None:
        """Of those that an earlier worker left running, only one that has spent nothing is run again."""
        for row in self._rows("running"):
            if spending_of(self._worker, self._claim, row.id).has_called:
                self._publishing.upload(row)
                self._save(_failed(row, RunError(WORKER_LOST, _INTERRUPTED)), "failed", error_type=WORKER_LOST)
            else:
                self._publishing.discard(row)
                self._save(replace(row, status="queued", started_us=None), "failed", error_type=WORKER_LOST)

    def run(self, order: JobSpec, tasks: Mapping[str, Path]) -> None:
        with ThreadPoolExecutor(min(order.concurrency, self._worker.settings.max_concurrent_trials)) as pool:
            for _ in pool.map(lambda row: self._run(row, order, tasks), self._rows("queued")):
                pass

    def have_all_ended(self) -> bool:
        return bool(self._count) and not self._rows("queued")

    def raise_for_failures(self) -> None:
        self._claim.check()
        if failed := self._rows("failed"):
            first = failed[0]
            tally = f"{len(failed):,} of {self._count:,} trials failed. The first was {first.id}, of {first.name}. "
            raise RunError(first.error_type or "", f"{tally if self._count > 1 else ''}{first.error}")

    def call_off_the_rest(self) -> None:
        def cancel(connection: Connection) -> None:
            for row in read_trials(connection, self._claim.job.id):
                if row.finished_us is None:
                    save_trial(connection, replace(row, status="cancelled"))

        self._claim.write(cancel)

    def _run(self, row: TrialRow, order: JobSpec, tasks: Mapping[str, Path]) -> None:
        self._claim.check()
        row = replace(row, status="running", started_us=now_us())
        self._save(row, "started")
        try:
            row, phases = self._attempt(row, order, tasks)
        except JobHandoff:
            raise
        except Exception as raised:  # noqa: BLE001 - it is this trial's ending, and the others go on
            row, phases = _failed(row, as_run_error(raised)), {}
        finally:
            self._publishing.upload(row)
        assert row.started_us and row.finished_us
        ending: dict[str, object] = {"duration_ms": (row.finished_us - row.started_us) // 1000}
        if row.error_type:
            self._save(row, "failed", **ending, error_type=row.error_type)
        else:
            self._save(row, "finished", **ending, reward=row.reward)
        self._trace(row, phases)

    def _attempt(
        self, row: TrialRow, order: JobSpec, tasks: Mapping[str, Path]
    ) -> tuple[TrialRow, Mapping[str, tuple[int, int]]]:
        worker, claim, agent = self._worker, self._claim, next(each for each in order.agents if each.name == row.name)
        if row.task not in tasks:
            raise RunError("TaskNotFound", f"The archive no longer holds the task `{row.task}`.")
        if agent.harbor_agent == "oracle" and order.instruction is not None:
            raise RunError("NoSolution", "`oracle` runs a task's own solution, and an instruction has none.")
        with leased_key(worker, claim, row.id, order.trial_budget, is_wanted=bool(agent.protocols)) as key:
            trial = Trial(
                task=tasks[row.task],
                folder=self._publishing.folder_of(row),
                harbor_agent=agent.harbor_agent,
                model=agent.gateway_model,
                protocols=agent.protocols,
                key=key,
                gateway_url=claim.with_retry(worker.gateway_url),
                correlation_id=claim.job.correlation_id,
                job_id=claim.job.id,
                timeout_sec=order.timeout_sec,
                accept_host_tools=order.accept_host_tools,
                verify=order.instruction is None,
            )
            outcome = worker.harbor.run(trial, claim.stop)
        if outcome.error_type:
            claim.check_held()
        return self._judged(row, outcome, key), outcome.phases

    def _judged(self, row: TrialRow, outcome: Outcome, key: str | None) -> TrialRow:
        rewards = dict(outcome.rewards) or None
        row = replace(row, reward=outcome.reward, rewards=rewards, sandbox=outcome.sandbox)
        row, failure = replace(row, status="succeeded", finished_us=now_us()), None
        if outcome.error_type:
            failure = RunError(outcome.error_type, self._worker.storable(outcome.error or "", key))
        if key:
            spending = spending_of(self._worker, self._claim, row.id)
            row = replace(row, stopped_by_budget=bool(spending.refusal), clamped=spending.was_clamped)
            if spending.refusal and (failure or not row.reward):
                failure = RunError("BudgetExceeded", spending.refusal)
        if failure and self._claim.job.cancelled_us:
            return replace(row, status="cancelled", error_type=history.CANCELLED)
        return _failed(row, failure) if failure else row

    def _save(self, row: TrialRow, state: str, **details: object) -> None:
        """With its event, so that the two never disagree."""
        job = self._claim.job
        about: dict[str, object] = {"model": row.model} if row.model else {}
        if job.kind == "harbor":
            about |= {"agent": row.name, "task": row.task, "attempt": row.attempt}
            about |= {"index": row.number, "of": self._count}

        def save(connection: Connection) -> None:
            save_trial(connection, replace(row, error=row.error and self._worker.storable(row.error)))
            history.tell(connection, job.id, "agent", state, **about, **details)

        self._claim.write(save)

    def _trace(self, row: TrialRow, phases: Mapping[str, tuple[int, int]]) -> None:
        job = self._claim.job
        principal = self._worker.access_cache.principals.by_key_id.get(job.key_id)
        assert row.started_us and row.finished_us
        trace = TrialTrace(
            job_id=job.id,
            correlation_id=job.correlation_id,
            member_id=job.member_id,
            member_name=(principal and principal.caller.member_name) or "",
            otel_trace_id=job.otel_trace_id,
            trial_id=row.id,
            agent=row.name,
            task=row.task,
            model=row.model,
            started_us=row.started_us,
            finished_us=row.finished_us,
            phases=phases,
            reward=row.reward,
            error_type=row.error_type,
        )
        self._worker.trace(trace)

    def _rows(self, status: str | None = None) -> list[TrialRow]:
        rows = self._claim.write(lambda connection: read_trials(connection, self._claim.job.id))
        return [row for row in rows if status in (None, row.status)]


def _failed(row: TrialRow, error: RunError) -> TrialRow:
    return replace(row, status="failed", finished_us=now_us(), error_type=error.error_type, error=str(error))


@dataclass
class TrialSpend:
    has_called: bool = False
    was_clamped: bool = False
    refusal: str | None = None  # by a cap, if no call got through after it


@contextmanager
def leased_key(
    worker: WorkerContext, claim: JobLease, trial_id: str, budget: int | None, *, is_wanted: bool
) -> Iterator[str | None]:
    if not is_wanted:
        yield None
        return
    job, key = claim.job, new_key()
    lease = Lease(
        hash_key(key), job.key_id, job.id, trial_id, job.correlation_id, job.budget, budget, now_us() + LEASE_US
    )

    def principal(connection: Connection) -> None:
        claim.check()  # under the lock that a cancellation takes, so that no key outlives one
        add_lease(connection, lease)

    claim.write(principal)
    try:
        claim.with_retry(worker.context.on_change)
        yield key
    finally:
        claim.write(lambda connection: end_leases(connection, job.id, trial_id))
        claim.with_retry(worker.context.on_change)


def spending_of(worker: WorkerContext, claim: JobLease, trial_id: str) -> TrialSpend:
    """Ask once its lease has ended."""

    def read() -> TrialSpend:
        worker.context.await_records()
        spending = TrialSpend()
        for _, call in read_job_calls(worker.context.database, claim.job, trial_id):
            if call.attempts:
                spending.has_called, spending.refusal = True, None
                spending.was_clamped |= "clamped_max_tokens" in call.metadata.get("budget", ())
            elif call.metadata.get("error_code", "").endswith("budget_exceeded"):
                spending.refusal = call.error_message
        return spending

    return claim.with_retry(read)
