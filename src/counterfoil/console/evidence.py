"""Checking the chains, and taking records away."""

from fastapi import Response

from counterfoil.api.context import TheDesk
from counterfoil.api.ledger import evidence_bundle
from counterfoil.api.logs import export_calls
from counterfoil.api.rules import Rule
from counterfoil.api.sdk import export_records
from counterfoil.console.downloads import attachment
from counterfoil.console.guard import NOT_BY_FOREIGN_LINK, pages_for
from counterfoil.console.logs.selection import LABELS, TABS
from counterfoil.console.page import ThePage
from counterfoil.formats.sdk_export import MAX_ROWS
from counterfoil.ledger.errors import Tampered
from counterfoil.services.evidence import BundleQuery
from counterfoil.services.export import ExportQuery
from counterfoil.services.log_query import RowQuery
from counterfoil.services.proofs import ProofService, SequenceRange
from counterfoil.services.sdk.export import ChainExportQuery
from counterfoil.services.sdk.names import InWorkspace
from counterfoil.services.sdk.records import SdkRecordService
from counterfoil.services.workspaces import WorkspaceService

readers, overseers = ROUTERS = pages_for(Rule.OWN), pages_for(Rule.OVERSEER)


@readers.get("/evidence")
def show_evidence(page: ThePage, desk: TheDesk) -> Response:
    try:
        signed, fault = page.backend.notary.checkpoint(), None
    except Tampered as error:  # which is when this page is needed most
        signed, fault = None, str(error)
    return page.render(
        "evidence/index.html",
        signed=signed,
        fault=fault,
        workspaces=[(each["name"], each["name"]) for each in WorkspaceService(desk).listing()],
        own_workspace=InWorkspace().chosen(desk).name,
        filters=_filters(page.query),
        labels=LABELS,
        logs=[(tab.log_type, tab.title) for tab in TABS if page.may(tab.rule.name)],
    )


@overseers.post("/evidence/verify")
def verify_audit_chain(page: ThePage, desk: TheDesk) -> Response:
    wanted = page.checked(SequenceRange, {name: value for name, value in page.form.items() if value})
    return page.show("evidence/audit.html", found=ProofService(desk, page.backend.notary).audit_integrity(wanted))


@readers.post("/evidence/verify-sdk")
def verify_sdk_chain(page: ThePage, desk: TheDesk) -> Response:
    where = page.checked(InWorkspace, page.form)
    found = SdkRecordService(desk, where).verify()
    return page.show("evidence/sdk.html", found=found, workspace=where.workspace, in_a_file=MAX_ROWS)


@readers.get("/evidence/sdk-records", dependencies=NOT_BY_FOREIGN_LINK)
def download_sdk_chain(page: ThePage, desk: TheDesk) -> Response:
    return export_records(page.checked(ChainExportQuery, page.query), desk, page.backend)


@readers.get("/evidence/checkpoint")
def download_checkpoint(page: ThePage, desk: TheDesk) -> Response:
    return attachment("checkpoint.txt", [ProofService(desk, page.backend.notary).checkpoint().encode()])


@readers.get("/evidence/key")
def download_verifier_key(page: ThePage) -> Response:
    return attachment("ledger.key", [str(page.backend.notary.key).encode()])


@readers.get("/evidence/export", dependencies=NOT_BY_FOREIGN_LINK)
def export_rows(page: ThePage, desk: TheDesk) -> Response:
    file_format, _, bodies = page.query.get("format", "csv").partition("-with-")
    wanted = _filters(page.query) | {"format": file_format, "bodies": bodies == "bodies"}
    return export_calls(page.checked(ExportQuery, wanted), desk)


@overseers.get("/evidence/bundle", dependencies=NOT_BY_FOREIGN_LINK)
def download_bundle(page: ThePage, desk: TheDesk) -> Response:
    return evidence_bundle(page.checked(BundleQuery, page.query), desk, page.backend)


def _filters(query: dict[str, str]) -> dict[str, object]:
    return {name: value for name, value in query.items() if name in RowQuery.model_fields}
