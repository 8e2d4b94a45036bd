"""What only a job has: artifacts, and a way to cancel it."""

from typing import Annotated

import msgspec
from fastapi import Response
from pydantic import BaseModel, Field

from counterfoil.access.context import ServiceContext
from counterfoil.api.context import ContextDep
from counterfoil.api.permissions import Rule
from counterfoil.api.sandbox import cancel, download_artifacts
from counterfoil.console.formatting import link
from counterfoil.console.guard import NOT_BY_FOREIGN_LINK, pages_for
from counterfoil.console.logs.transcript import Excerpt, laid_out
from counterfoil.console.page import ThePage, attachment
from counterfoil.core.errors import HttpError
from counterfoil.logs.query import Text
from counterfoil.runs.service import Artifacts
from counterfoil.runs.timelines.runs import Run
from counterfoil.wire.jsontext import JsonObject

readers, doers = pages_for(Rule.OWN), pages_for(Rule.DOER)

_SHOWN_BYTES = 256_000


class JobPageQuery(BaseModel):
    id: Text


class Files(JobPageQuery):
    find: Text = ""
    start: Annotated[int, Field(ge=0)] = 0


class File(JobPageQuery):
    path: str


def files_of(context: ServiceContext, run: Run) -> JsonObject | None:
    """Or why they cannot be had, which is no reason to hide the rest of a job."""
    try:
        return Artifacts(context, run.id).listing() if run.job else None
    except HttpError as error:
        return {"problem": error.message}


@doers.post("/runs/cancel")
def cancel_job(page: ThePage, context: ContextDep) -> Response:
    job_id = page.checked(JobPageQuery, page.query).id
    cancel(job_id, context, page.backend)
    return page.go(link("/runs/view", id=job_id))


@readers.get("/runs/artifacts")
def list_artifacts(page: ThePage, context: ContextDep) -> Response:
    wanted = page.checked(Files, page.query)
    listing = Artifacts(context, wanted.id).listing()
    files = [file for file in listing["files"] if wanted.find in file["path"]]
    return page.render("runs/artifacts.html", wanted=wanted, files=files, is_complete=listing["is_complete"])


@readers.get("/runs/artifacts/all", dependencies=NOT_BY_FOREIGN_LINK)
def download_all_artifacts(page: ThePage, context: ContextDep) -> Response:
    return download_artifacts(page.checked(JobPageQuery, page.query).id, context)


@readers.get("/runs/artifact", dependencies=NOT_BY_FOREIGN_LINK)
def show_artifact(page: ThePage, context: ContextDep) -> Response:
    wanted = page.checked(File, page.query)
    start = next(Artifacts(context, wanted.id).read_file(wanted.path), b"")
    if wanted.path.endswith(".json"):
        shown = laid_out(msgspec.Raw(start))
    else:
        shown = Excerpt(start[:_SHOWN_BYTES].decode(errors="replace"), len(start) > _SHOWN_BYTES)
    return page.render("runs/artifact.html", wanted=wanted, shown=shown, is_text=b"\0" not in start)


@readers.get("/runs/artifact/download", dependencies=NOT_BY_FOREIGN_LINK)
def download_artifact(page: ThePage, context: ContextDep) -> Response:
    wanted = page.checked(File, page.query)
    return attachment(wanted.path.rpartition("/")[2], Artifacts(context, wanted.id).read_file(wanted.path))
