"""Routes for checkpoints, proofs and evidence bundles, under /api/ledger and /api/logs."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryFile
from typing import Annotated, BinaryIO

from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse, StreamingResponse

from counterfoil.api.context import BackendDep, ContextDep, Json
from counterfoil.api.openapi import returns
from counterfoil.api.permissions import GuardedRoute
from counterfoil.evidence.bundles import Bundle, BundleQuery
from counterfoil.evidence.proofs import ConsistencyQuery, ProofService, SequenceRange

router = APIRouter(prefix="/api", tags=["ledger"], route_class=GuardedRoute)


@router.get(
    "/ledger/key",
    response_class=PlainTextResponse,
    openapi_extra=returns(other={"text/plain": "string; The public key that verifies checkpoints."}),
)
def verifier_key(backend: BackendDep) -> str:
    return str(backend.checkpoints.key)


@router.get(
    "/ledger/checkpoint",
    response_class=PlainTextResponse,
    openapi_extra=returns(other={"text/plain": "string; A signed note."}),
)
def checkpoint(context: ContextDep, backend: BackendDep) -> str:
    """Return a signed checkpoint that covers every finished call."""
    return ProofService(context, backend.checkpoints).checkpoint()


@router.get("/ledger/consistency", openapi_extra=returns("ConsistencyProof"))
def consistency_proof(query: Annotated[ConsistencyQuery, Query()], context: ContextDep, backend: BackendDep) -> Json:
    """Prove that the ledger only grew between two sizes."""
    return Json(ProofService(context, backend.checkpoints).consistency(query))


@router.get("/ledger/bundle", openapi_extra=returns(other={"application/jsonl": "BundleHeader | BundleLine"}))
def evidence_bundle(
    query: Annotated[BundleQuery, Query()], context: ContextDep, backend: BackendDep
) -> StreamingResponse:
    """Download an evidence bundle, which `counterfoil verify` checks."""
    # Write to a file first, so that a slow download does not keep a snapshot of the database open.
    with ExitStack() as on_failure:
        file = on_failure.enter_context(TemporaryFile())
        file.writelines(chunk.data for chunk in Bundle(context, backend.checkpoints, query).chunks())
        on_failure.pop_all()
    headers = {"content-disposition": 'attachment; filename="evidence.bundle"', "content-length": str(file.tell())}
    return StreamingResponse(_read_and_close(file), headers=headers, media_type="application/jsonl")


@router.get("/logs/audit/verify-integrity", openapi_extra=returns("AuditVerification"))
def verify_audit_chain(query: Annotated[SequenceRange, Query()], context: ContextDep, backend: BackendDep) -> Json:
    return Json(ProofService(context, backend.checkpoints).audit_integrity(query))


@router.get("/logs/{request_id}/receipt", openapi_extra=returns("Receipt"))
def receipt(request_id: str, context: ContextDep, backend: BackendDep) -> Json:
    """Prove that this record is in the ledger."""
    return Json(ProofService(context, backend.checkpoints).receipt(request_id))


def _read_and_close(file: BinaryIO) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, 1 << 20), b"")
