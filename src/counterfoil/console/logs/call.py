"""One row of any kind, and its downloads."""

from typing import Annotated, Literal

import msgspec
from fastapi import Response
from pydantic import BaseModel, Field

from counterfoil.access.context import ServiceContext
from counterfoil.api.context import ContextDep
from counterfoil.api.permissions import Rule
from counterfoil.console.guard import pages_for
from counterfoil.console.logs import transcript
from counterfoil.console.logs.selection import tab_of
from counterfoil.console.page import Page, ThePage, attachment
from counterfoil.core.errors import HttpError
from counterfoil.core.ids import ULID_LENGTH
from counterfoil.evidence.proofs import ProofService
from counterfoil.ledger.errors import Tampered
from counterfoil.logs.query import Text
from counterfoil.logs.service import LogBrowser, LogService
from counterfoil.records.log_types import BODY_KEYS
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

router = pages_for(Rule.OWN)

TurnCount = Annotated[int, Field(ge=1)]


class CallPageQuery(BaseModel):
    id: Text
    view: Literal["overview", "raw", "headers", "receipt"] = "overview"
    request_end: TurnCount | None = None
    response_end: TurnCount | None = None


class DownloadQuery(BaseModel):
    id: Text
    part: Literal["row", "request", "response", "receipt"]


@router.get("/logs/call")
def show_row(page: ThePage, context: ContextDep) -> Response:
    look = page.checked(CallPageQuery, page.query)
    row = LogService(context.database, context.caller).row(look.id)
    shown: JsonObject = {}
    match look.view:
        case "overview":
            shown["request"] = transcript.passage(row, "request", look.request_end)
            shown["response"] = transcript.passage(row, "response", look.response_end)
            shown["children"] = LogBrowser(context.database, context.caller).children(row)
        case "raw":
            content = BODY_KEYS.get(row["log_type"], ("error_details",))
            metadata = {name: value for name, value in row["log_metadata"].items() if name not in content}
            shown = {"bodies": transcript, "metadata": msgspec.Raw(jsontext.dumps(metadata))}
        case "receipt":
            shown = _receipt_or_fault(page, context, look.id)
    about = {"row": row, "tab": tab_of(row["log_type"]), "run": _run_of(row), "view": look.view}
    return page.render(f"logs/call/{look.view}.html", 200, **about, **shown)


@router.get("/logs/download")
def download(page: ThePage, context: ContextDep) -> Response:
    wanted = page.checked(DownloadQuery, page.query)
    if wanted.part == "receipt":
        found = ProofService(context, page.backend.checkpoints).receipt(wanted.id)
    else:
        row = LogService(context.database, context.caller).row(wanted.id)
        found = row if wanted.part == "row" else row[f"{wanted.part}_body"]
    return attachment(f"{wanted.part}.json", [jsontext.dumps(found)])


def _receipt_or_fault(page: Page, context: ServiceContext, request_id: str) -> JsonObject:
    try:
        receipt = ProofService(context, page.backend.checkpoints).receipt(request_id)
    except (Tampered, HttpError) as error:
        return {"receipt": None, "fault": error.message if isinstance(error, HttpError) else str(error)}
    return {"receipt": msgspec.to_builtins(receipt)}


def _run_of(row: JsonObject) -> str | None:
    """A call that sent no correlation id has its own request id for one."""
    sent_none = row["request_id"][:ULID_LENGTH] == row["correlation_id"]
    run: str | None = row["session_id"] if sent_none else row["correlation_id"]
    return None if row["log_type"] == "sdk" or (row["log_type"] == "audit" and sent_none) else run
