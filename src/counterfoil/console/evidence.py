"""Checking the chains, and taking records away."""

from fastapi import Response

from counterfoil.admin.members import WorkspaceService
from counterfoil.api.context import ContextDep
from counterfoil.api.ledger import evidence_bundle
from counterfoil.api.logs import export_calls
from counterfoil.api.permissions import Rule
from counterfoil.api.sdk import export_records
from counterfoil.console.guard import NOT_BY_FOREIGN_LINK, pages_for
from counterfoil.console.logs.selection import LABELS, TABS
from counterfoil.console.page import ThePage, attachment
from counterfoil.evidence.bundles import BundleQuery
from counterfoil.evidence.proofs import ProofService, SequenceRange
from counterfoil.formats.sdk_export import MAX_ROWS
from counterfoil.ledger.errors import Tampered
from counterfoil.logs.export import ExportQuery
from counterfoil.logs.query import RowQuery
from counterfoil.sdk_records.export import ChainExportQuery
from counterfoil.sdk_records.service import InWorkspace, SdkRecordService

readers, overseers = ROUTERS = pages_for(Rule.OWN), pages_for(Rule.OVERSEER)


@readers.get("/evidence")
def show_evidence(page: ThePage, context: ContextDep) -> Response:
    try:
        signed, fault = page.backend.checkpoints.checkpoint(), None
    except Tampered as error:  # which is when this page is needed most
        signed, fault = None, str(error)
    return page.render(
        "evidence/index.html",
        signed=signed,
        fault=fault,
        workspaces=[(each["name"], each["name"]) for each in WorkspaceService(context).listing()],
        own_workspace=InWorkspace().resolve(context).name,
        filters=_filters(page.query),
        labels=LABELS,
        logs=[(tab.log_type, tab.title) for tab in TABS if page.may(tab.rule.name)],
    )


@overseers.post("/evidence/verify")
def verify_audit_chain(page: ThePage, context: ContextDep) -> Response:
    wanted = page.checked(SequenceRange, {name: value for name, value in page.form.items() if value})
    return page.show(
        "evidence/audit.html", found=ProofService(context, page.backend.checkpoints).audit_integrity(wanted)
    )


@readers.post("/evidence/verify-sdk")
def verify_sdk_chain(page: ThePage, context: ContextDep) -> Response:
    where = page.checked(InWorkspace, page.form)
    found = SdkRecordService(context, where).verify()
    return page.show("evidence/sdk.html", found=found, workspace=where.workspace, in_a_file=MAX_ROWS)


@readers.get("/evidence/sdk-records", dependencies=NOT_BY_FOREIGN_LINK)
def download_sdk_chain(page: ThePage, context: ContextDep) -> Response:
    return export_records(page.checked(ChainExportQuery, page.query), context, page.backend)


@readers.get("/evidence/checkpoint")
def download_checkpoint(page: ThePage, context: ContextDep) -> Response:
    return attachment("checkpoint.txt", [ProofService(context, page.backend.checkpoints).checkpoint().encode()])


@readers.get("/evidence/key")
def download_verifier_key(page: ThePage) -> Response:
    return attachment("ledger.key", [str(page.backend.checkpoints.key).encode()])


@readers.get("/evidence/export", dependencies=NOT_BY_FOREIGN_LINK)
def export_rows(page: ThePage, context: ContextDep) -> Response:
    file_format, _, bodies = page.query.get("format", "csv").partition("-with-")
    wanted = _filters(page.query) | {"format": file_format, "bodies": bodies == "bodies"}
    return export_calls(page.checked(ExportQuery, wanted), context)


@overseers.get("/evidence/bundle", dependencies=NOT_BY_FOREIGN_LINK)
def download_bundle(page: ThePage, context: ContextDep) -> Response:
    return evidence_bundle(page.checked(BundleQuery, page.query), context, page.backend)


def _filters(query: dict[str, str]) -> dict[str, object]:
    return {name: value for name, value in query.items() if name in RowQuery.model_fields}
