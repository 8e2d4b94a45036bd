"""Stops and resumes the calls of one run."""

from counterfoil.access.context import ServiceContext
from counterfoil.access.workspaces import ambiguous, find_workspace, run_workspace
from counterfoil.core.clock import iso
from counterfoil.core.errors import HttpError
from counterfoil.gateway.request_info import MAX_LABEL
from counterfoil.store.access.directory import EVERY_WORKSPACE, NO_KEYS, resume_run, stop_run
from counterfoil.wire.jsontext import JsonObject


class RunStopService:
    """Manages the list of stopped runs, each named by its workspace and a correlation id or an agent's session id."""

    def __init__(self, context: ServiceContext) -> None:
        self._context = context

    def listing(self) -> list[JsonObject]:
        snapshot = self._context.read(NO_KEYS)
        names = {each.id: each.name for each in snapshot.workspaces.values()}
        return [
            {"run_id": run_id, "workspace": names.get(workspace_id), "stopped_at": iso(stopped_us)}
            for (workspace_id, run_id), stopped_us in sorted(snapshot.stopped_runs.items(), key=lambda run: run[1])
        ]

    def stop(self, run_id: str, workspace: str | None = None) -> None:
        """Stop a run. An id that no call has yet is stopped everywhere, since its first call may be in progress."""
        context = self._context
        if not 0 < len(run_id) <= MAX_LABEL or "\0" in run_id:
            raise HttpError(422, "invalid_request", f"A run's id has 1 to {MAX_LABEL} characters.", param="run_id")
        run_id = context.audit_records.privacy.text(run_id)
        if not workspace:
            context.await_records()
        with context.database.read() as connection:
            found = run_workspace(connection, context.caller, run_id, workspace)
        workspace_id, name = (found.id, found.name) if found else (EVERY_WORKSPACE, None)
        with context.change("run", "stop", run_id, workspace=name) as (connection, snapshot):
            if (workspace_id, run_id) not in snapshot.stopped_runs:
                stop_run(connection, workspace_id, run_id)

    def resume(self, run_id: str, workspace: str | None = None) -> None:
        with self._context.change("run", "resume", run_id, workspace=workspace) as (connection, snapshot):
            if all(each != run_id for _, each in snapshot.stopped_runs):
                run_id = self._context.audit_records.privacy.text(run_id)
            stopped = {workspace_id for workspace_id, each in snapshot.stopped_runs if each == run_id}
            resumed = stopped
            if workspace:
                chosen = find_workspace(self._context.caller, snapshot.workspaces.values(), workspace).id
                resumed = stopped & {chosen, EVERY_WORKSPACE}
                if EVERY_WORKSPACE in stopped:  # the others stay stopped
                    for other in snapshot.workspaces.keys() - stopped - {chosen}:
                        stop_run(connection, other, run_id)
            elif len(named := stopped - {EVERY_WORKSPACE}) > 1:
                raise ambiguous("a stopped run with that id", (snapshot.workspaces[each].name for each in named))
            if not resumed:
                raise HttpError(404, "run_not_stopped", "No run with that id is stopped.")
            resume_run(connection, resumed, run_id)
