"""What only a job has: artifacts, and a way to cancel it."""

from typing import Annotated

import msgspec
from fastapi import Response
from pydantic import BaseModel, Field

from counterfoil.api.context import TheDesk
from counterfoil.api.rules import Rule
from counterfoil.api.sandbox import cancel, download_artifacts
from counterfoil.console.downloads import attachment
from counterfoil.console.guard import NOT_BY_FOREIGN_LINK, pages_for
from counterfoil.console.logs.bodies import Excerpt, laid_out
from counterfoil.console.page import ThePage
from counterfoil.console.wording import link
from counterfoil.errors import HttpError
from counterfoil.services.desk import Desk
from counterfoil.services.jobs.artifacts import Artifacts
from counterfoil.services.log_query import Text
from counterfoil.services.timelines.runs import Run
from counterfoil.wire.jsontext import JsonObject

readers, doers = pages_for(Rule.OWN), pages_for(Rule.DOER)

_SHOWN_BYTES = 256_000


class OfJob(BaseModel):
    id: Text


class Files(OfJob):
    find: Text = ""
    start: Annotated[int, Field(ge=0)] = 0


class File(OfJob):
    path: str


def files_of(desk: Desk, run: Run) -> JsonObject | None:
    """Or why they cannot be had, which is no reason to hide the rest of a job."""
    try:
        return Artifacts(desk, run.id).listing() if run.job else None
    except HttpError as error:
        return {"problem": error.message}


@doers.post("/runs/cancel")
def cancel_job(page: ThePage, desk: TheDesk) -> Response:
    job_id = page.checked(OfJob, page.query).id
    cancel(job_id, desk, page.backend)
    return page.go(link("/runs/view", id=job_id))


@readers.get("/runs/artifacts")
def list_artifacts(page: ThePage, desk: TheDesk) -> Response:
    wanted = page.checked(Files, page.query)
    listing = Artifacts(desk, wanted.id).listing()
    files = [file for file in listing["files"] if wanted.find in file["path"]]
    return page.render("runs/artifacts.html", wanted=wanted, files=files, is_complete=listing["is_complete"])


@readers.get("/runs/artifacts/all", dependencies=NOT_BY_FOREIGN_LINK)
def download_all_artifacts(page: ThePage, desk: TheDesk) -> Response:
    return download_artifacts(page.checked(OfJob, page.query).id, desk)


@readers.get("/runs/artifact", dependencies=NOT_BY_FOREIGN_LINK)
def show_artifact(page: ThePage, desk: TheDesk) -> Response:
    wanted = page.checked(File, page.query)
    start = next(Artifacts(desk, wanted.id).one(wanted.path), b"")
    if wanted.path.endswith(".json"):
        shown = laid_out(msgspec.Raw(start))
    else:
        shown = Excerpt(start[:_SHOWN_BYTES].decode(errors="replace"), len(start) > _SHOWN_BYTES)
    return page.render("runs/artifact.html", wanted=wanted, shown=shown, is_text=b"\0" not in start)


@readers.get("/runs/artifact/download", dependencies=NOT_BY_FOREIGN_LINK)
def download_artifact(page: ThePage, desk: TheDesk) -> Response:
    wanted = page.checked(File, page.query)
    return attachment(wanted.path.rpartition("/")[2], Artifacts(desk, wanted.id).one(wanted.path))
