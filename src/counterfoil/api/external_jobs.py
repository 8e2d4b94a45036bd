"""Routes for jobs that a user's own Harbor runs. The routes in `sandbox.py` read and cancel them like any other job."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from counterfoil.api.context import BackendDep, ContextDep, InfoDep, Json
from counterfoil.api.openapi import returns
from counterfoil.api.permissions import GuardedRoute
from counterfoil.runs.external.jobs import ExternalJobs
from counterfoil.runs.external.schemas import MAX_REPORT_BYTES, OpenJob, StartTrial, TrialOutcome, TrialReport
from counterfoil.runs.external.trials import ExternalTrials
from counterfoil.runs.service import JobService


class _ReportRoute(GuardedRoute):
    max_body = MAX_REPORT_BYTES


async def _jobs(backend: BackendDep, context: ContextDep) -> ExternalJobs:
    return ExternalJobs(backend.runs.worker, context)


Interrupted = Annotated[bool, Query(description="Harbor stopped before it had run every trial.")]
JobsDep = Annotated[ExternalJobs, Depends(_jobs)]

router = APIRouter(prefix="/sandbox/harbor/v2/external-jobs", tags=["sandbox"], route_class=GuardedRoute)


@router.post("", openapi_extra=returns("ExternalJob"))
def open_external_job(body: OpenJob, jobs: JobsDep, backend: BackendDep, info: InfoDep) -> Json:
    """Find or create the job for one of Harbor's."""
    return Json(jobs.open(body, backend.runs.models, info))


@router.post("/{job_id}/heartbeat", openapi_extra=returns("JobTicket"))
def keep_external_job_alive(job_id: str, jobs: JobsDep) -> Json:
    """Keep a job and the keys of its trials alive for ten more minutes."""
    return Json(jobs.heartbeat(job_id))


@router.post("/{job_id}/keys", status_code=201, openapi_extra=returns("TrialKey"))
def lease_trial_key(job_id: str, body: StartTrial, jobs: JobsDep) -> Json:
    """Start a trial and lease its key, which is under the trial's cap, the job's cap and the caller's own limits."""
    return Json(ExternalTrials(jobs, job_id).lease(body), 201, {"cache-control": "no-store"})


@router.get("/{job_id}/calls", openapi_extra=returns("TrialCalls"))
def check_trial_calls(job_id: str, query: Annotated[TrialOutcome, Query()], jobs: JobsDep) -> Json:
    """Say whether a trial has called the gateway, and whether a cap stopped it."""
    return Json(ExternalTrials(jobs, job_id).calls(query))


def report_trial(job_id: str, body: TrialReport, jobs: JobsDep) -> Json:
    """Store the result and the trajectories of a trial, and revoke its key."""
    return Json(ExternalTrials(jobs, job_id).report(body))


router.add_api_route(
    "/{job_id}/results",
    report_trial,
    methods=["POST"],
    route_class_override=_ReportRoute,
    openapi_extra=returns("TrialResult"),
)


@router.post("/{job_id}/finish", openapi_extra=returns("Job"))
def finish_external_job(job_id: str, jobs: JobsDep, backend: BackendDep, interrupted: Interrupted = False) -> Json:
    """End a job: revoke its keys, and record its files and its result in the ledger."""
    jobs.finish(job_id, backend.runs.dispatcher.closing, was_interrupted=interrupted)
    return Json(JobService(jobs.context).status(job_id, with_trials=False))
