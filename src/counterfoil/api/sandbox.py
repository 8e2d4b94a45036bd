"""Routes for agent runs and Harbor jobs, under /sandbox."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.responses import StreamingResponse

from counterfoil.api.context import BackendDep, ContextDep, InfoDep, Json
from counterfoil.api.openapi import returns
from counterfoil.api.permissions import GuardedRoute
from counterfoil.runs.reports import read_job_trials
from counterfoil.runs.schemas import AgentRun, ExecuteTasks, JobQuery, Rerun
from counterfoil.runs.service import Artifacts, JobService
from counterfoil.runs.status import PREFIXES
from counterfoil.runs.submission import Submission, store_upload
from counterfoil.wire.jsontext import JsonObject

_BYTES = {"schema": {"type": "string", "format": "binary"}}
_EVENTS = "JobMetaEvent | JobPhaseEvent | JobDoneEvent; The `data` of one event."
_SUBMITS_JOB: dict[str, Any] = {
    "status_code": 202,
    "openapi_extra": {"parameters": [{"$ref": "#/components/parameters/IdempotencyKey"}], **returns("JobTicket")},
}
# An agent wrote these files, so a browser must never render one as a page.
_DOWNLOAD_HEADERS = {"x-content-type-options": "nosniff", "content-disposition": "attachment"}


class _UploadRoute(GuardedRoute):
    max_body = None


async def _submission(backend: BackendDep, context: ContextDep, info: InfoDep) -> Submission:
    return Submission(backend.runs.worker, backend.runs.models, context, info)


SubmissionDep = Annotated[Submission, Depends(_submission)]
JobQueryParams = Annotated[JobQuery, Query()]

router = APIRouter(tags=["sandbox"], route_class=GuardedRoute)


def _accepted(backend: BackendDep, ticket: JsonObject) -> Json:
    backend.runs.dispatcher.wake()
    ticket |= {name: f"{backend.public_url or ''}{ticket[name]}" for name in ("status_url", "events_url")}
    return Json(ticket, 202, {"location": ticket["status_url"]})


@router.post(PREFIXES["agent"], **_SUBMITS_JOB)
def submit_agent_run(run: AgentRun, submission: SubmissionDep, backend: BackendDep) -> Json:
    """Run an agent on an instruction, in an empty working directory."""
    return _accepted(backend, submission.agent_run(run))


@router.post(f"{PREFIXES['harbor']}/execute-tasks", **_SUBMITS_JOB)
def execute_tasks(body: ExecuteTasks, submission: SubmissionDep, backend: BackendDep) -> Json:
    """Run each agent on a Harbor task, or on every task of a dataset."""
    return _accepted(backend, submission.execute_tasks(body))


async def upload_archive(request: Request, context: ContextDep, backend: BackendDep) -> Json:
    """Store a task archive. The request body is a tar.gz or a zip."""
    chunks = request.state.info.body_reader.chunks(request.receive)
    return Json(await store_upload(backend.runs.worker, context, chunks), 201)


router.add_api_route(
    "/sandbox/harbor/v2/archives",
    upload_archive,
    methods=["POST"],
    status_code=201,
    route_class_override=_UploadRoute,
    openapi_extra={"requestBody": {"required": True, "content": {"application/octet-stream": _BYTES}}}
    | returns("UploadedArchive"),
)


@router.get("/sandbox/v1/jobs", openapi_extra=returns("JobPage"))
def list_all_jobs(query: JobQueryParams, context: ContextDep) -> Json:
    """List agent runs and Harbor jobs together, newest first."""
    return Json(JobService(context).listing(query))


@router.get(PREFIXES["agent"], openapi_extra=returns("JobPage"))
def list_agent_runs(query: JobQueryParams, context: ContextDep) -> Json:
    return Json(JobService(context).listing(query, "agent"))


@router.get(PREFIXES["harbor"], openapi_extra=returns("JobPage"))
def list_harbor_jobs(query: JobQueryParams, context: ContextDep) -> Json:
    return Json(JobService(context).listing(query, "harbor"))


def read_status(job_id: str, context: ContextDep) -> Json:
    return Json(JobService(context).status(job_id))


def list_trials(job_id: str, context: ContextDep) -> Json:
    """Return the scores and costs of a job's trials, merged with those of its reruns. A report is built from these."""
    return Json(read_job_trials(context, job_id))


def watch_events(
    job_id: str, context: ContextDep, backend: BackendDep, last_event_id: Annotated[int | None, Header(ge=0)] = None
) -> StreamingResponse:
    """Stream server-sent events: `meta`, a `phase` for each transition, then `done`."""
    job = JobService(context).find(job_id)
    if last_event_id is not None and last_event_id > job.last_event:
        last_event_id = job.last_event - 1  # this job has no such event, but the client still needs `done`
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(backend.runs.events.watch(job.id, last_event_id), 200, headers, "text/event-stream")


def cancel(job_id: str, context: ContextDep, backend: BackendDep) -> Json:
    """Cancel a job. A running job saves its artifacts first, so its status changes a moment later."""
    status = JobService(context).cancel(job_id)
    backend.runs.dispatcher.wake()
    return Json(status)


def rerun(job_id: str, submission: SubmissionDep, backend: BackendDep, body: Rerun | None = None) -> Json:
    """Submit the trials that failed or scored 0 as a new job."""
    return _accepted(backend, submission.rerun(job_id, body or Rerun()))


def list_artifacts(job_id: str, context: ContextDep) -> Json:
    return Json(Artifacts(context, job_id).listing())


def download_artifacts(job_id: str, context: ContextDep) -> StreamingResponse:
    archive = Artifacts(context, job_id).as_tar_gz()
    headers = _DOWNLOAD_HEADERS | {"content-disposition": f'attachment; filename="{job_id}.tar.gz"'}
    return StreamingResponse(archive, 200, headers, "application/gzip")


def download_artifact(job_id: str, path: str, context: ContextDep) -> StreamingResponse:
    content = Artifacts(context, job_id).read_file(path)
    return StreamingResponse(content, 200, _DOWNLOAD_HEADERS, "application/octet-stream")


# Either prefix finds a job of either kind.
for _job in (f"{prefix}/{{job_id}}" for prefix in PREFIXES.values()):
    router.get(_job, openapi_extra=returns("Job"))(read_status)
    router.get(f"{_job}/events", openapi_extra=returns(other={"text/event-stream": _EVENTS}))(watch_events)
    router.get(f"{_job}/trials", openapi_extra=returns("TrialSet"))(list_trials)
    router.post(f"{_job}/cancel", openapi_extra=returns("Job"))(cancel)
    router.post(f"{_job}/rerun", **_SUBMITS_JOB)(rerun)
    router.get(f"{_job}/artifacts", openapi_extra=returns("ArtifactList"))(list_artifacts)
    router.get(f"{_job}/artifacts.tar.gz", openapi_extra=returns(other={"application/gzip": "binary"}))(
        download_artifacts
    )
    router.get(f"{_job}/artifacts/{{path:path}}", openapi_extra=returns(other={"application/octet-stream": "binary"}))(
        download_artifact
    )
