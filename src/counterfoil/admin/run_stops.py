"""Stops and resumes the calls of one run."""

from counterfoil.access.context import ServiceContext
from counterfoil.core.clock import iso
from counterfoil.core.errors import HttpError
from counterfoil.gateway.request_info import MAX_LABEL
from counterfoil.store.access.directory import NO_KEYS, resume_run, stop_run
from counterfoil.wire.jsontext import JsonObject


class RunStopService:
    """Manages the list of stopped runs, each named by a correlation id or an agent's session id."""

    def __init__(self, context: ServiceContext) -> None:
        self._context = context

    def listing(self) -> list[JsonObject]:
        stopped = sorted(self._context.read(NO_KEYS).stopped_runs.items(), key=lambda run: run[1])
        return [{"run_id": run_id, "stopped_at": iso(stopped_us)} for run_id, stopped_us in stopped]

    def stop(self, run_id: str) -> None:
        if not 0 < len(run_id) <= MAX_LABEL or "\0" in run_id:
            raise HttpError(422, "invalid_request", f"A run's id has 1 to {MAX_LABEL} characters.", param="run_id")
        with self._context.change("run", "stop", run_id) as (connection, snapshot):
            if run_id not in snapshot.stopped_runs:
                stop_run(connection, run_id)

    def resume(self, run_id: str) -> None:
        with self._context.change("run", "resume", run_id) as (connection, snapshot):
            if run_id not in snapshot.stopped_runs:
                raise HttpError(404, "run_not_stopped", "No run with that id is stopped.")
            resume_run(connection, run_id)
