"""One row of any kind, and its downloads."""

from typing import Annotated, Literal

import msgspec
from fastapi import Response
from pydantic import BaseModel, Field

from counterfoil.api.context import TheDesk
from counterfoil.api.rules import Rule
from counterfoil.console.downloads import attachment
from counterfoil.console.guard import pages_for
from counterfoil.console.logs import bodies, talk
from counterfoil.console.logs.selection import tab_of
from counterfoil.console.page import Page, ThePage
from counterfoil.errors import HttpError
from counterfoil.ids import ULID_LENGTH
from counterfoil.ledger.errors import Tampered
from counterfoil.services.desk import Desk
from counterfoil.services.log_browsing import LogBrowser
from counterfoil.services.log_query import Text
from counterfoil.services.logs import LogService
from counterfoil.services.proofs import ProofService
from counterfoil.services.tool_content import SHOWN_AS
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

router = pages_for(Rule.OWN)

TurnCount = Annotated[int, Field(ge=1)]


class Look(BaseModel):
    id: Text
    view: Literal["overview", "raw", "headers", "receipt"] = "overview"
    request_end: TurnCount | None = None
    response_end: TurnCount | None = None


class Download(BaseModel):
    id: Text
    part: Literal["row", "request", "response", "receipt"]


@router.get("/logs/call")
def show_row(page: ThePage, desk: TheDesk) -> Response:
    look = page.checked(Look, page.query)
    row = LogService(desk.database, desk.caller).row(look.id)
    shown: JsonObject = {}
    match look.view:
        case "overview":
            shown["request"] = talk.passage(row, "request", look.request_end)
            shown["response"] = talk.passage(row, "response", look.response_end)
            shown["children"] = LogBrowser(desk.database, desk.caller).children(row)
        case "raw":
            content = SHOWN_AS.get(row["log_type"], ("error_details",))
            metadata = {name: value for name, value in row["log_metadata"].items() if name not in content}
            shown = {"bodies": bodies, "metadata": msgspec.Raw(jsontext.dumps(metadata))}
        case "receipt":
            shown = _receipt_or_fault(page, desk, look.id)
    about = {"row": row, "tab": tab_of(row["log_type"]), "run": _run_of(row), "view": look.view}
    return page.render(f"logs/call/{look.view}.html", 200, **about, **shown)


@router.get("/logs/download")
def download(page: ThePage, desk: TheDesk) -> Response:
    wanted = page.checked(Download, page.query)
    if wanted.part == "receipt":
        found = ProofService(desk, page.backend.notary).receipt(wanted.id)
    else:
        row = LogService(desk.database, desk.caller).row(wanted.id)
        found = row if wanted.part == "row" else row[f"{wanted.part}_body"]
    return attachment(f"{wanted.part}.json", [jsontext.dumps(found)])


def _receipt_or_fault(page: Page, desk: Desk, request_id: str) -> JsonObject:
    try:
        receipt = ProofService(desk, page.backend.notary).receipt(request_id)
    except (Tampered, HttpError) as error:
        return {"receipt": None, "fault": error.message if isinstance(error, HttpError) else str(error)}
    return {"receipt": msgspec.to_builtins(receipt)}


def _run_of(row: JsonObject) -> str | None:
    """A call that sent no correlation id has its own request id for one."""
    sent_none = row["request_id"][:ULID_LENGTH] == row["correlation_id"]
    run: str | None = row["session_id"] if sent_none else row["correlation_id"]
    return None if row["log_type"] == "sdk" or (row["log_type"] == "audit" and sent_none) else run
