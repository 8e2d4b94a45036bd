"""Sending one batch, and getting the rest of it through when the backend refuses a part."""

import re
from typing import TYPE_CHECKING, Any

from counterfoil_sdk.delivery.spool import Row, Spool
from counterfoil_sdk.errors import BackendError, Warnings
from counterfoil_sdk.settings import INGEST_PATH

if TYPE_CHECKING:
    from counterfoil_sdk.delivery.backend import Backend

BATCH_SIZE = 10
REFUSALS = (400, 409, 413, 422)
UNCONFIRMED_PAUSE = 60
# What to give up, in turn, for an old backend that does not say which field it lacks.
NEWER_FIELDS = ({"system_id"}, {"policy_tag_raw"}, {"ruleset_version", "ruleset_hash"})


def deliver(rows: list[Row], backend: "Backend", spool: Spool, warn: Warnings) -> None:
    """Raises BackendError if the fault is the backend's and not a record's."""
    try:
        reply = backend.request("POST", INGEST_PATH, [row.record for row in rows])
    except BackendError as error:
        if error.status not in REFUSALS:
            raise
        refusal = error
    else:
        _keep_receipts(rows, reply, spool)
        return
    unwanted = _unwanted_keys(rows, refusal) if refusal.status == 422 else []
    if any(unwanted):
        warn(f"records are sent without {', '.join(sorted(set().union(*unwanted)))}, after {refusal}")
        pairs = zip(rows, unwanted, strict=True)
        deliver([spool.strip(row, keys, str(refusal)) if keys else row for row, keys in pairs], backend, spool, warn)
    elif len(rows) > 1:
        deliver(rows[: len(rows) // 2], backend, spool, warn)
        deliver(rows[len(rows) // 2 :], backend, spool, warn)
    else:
        spool.refuse(rows[0], str(refusal))
        warn(f"a record was refused with HTTP {refusal.status} and is kept in the spool: run `counterfoil-sdk doctor`")


def _keep_receipts(rows: list[Row], reply: dict[str, Any], spool: Spool) -> None:
    confirmed = {}
    for receipt in reply["receipts"] if isinstance(reply.get("receipts"), list) else []:
        match receipt:
            case {"event_id": str(event_id), "status": "accepted" | "duplicate"}:
                confirmed[event_id] = receipt
    receipts = {row.id: confirmed[row.record["event_id"]] for row in rows if row.record["event_id"] in confirmed}
    if not receipts:
        raise BackendError("the reply holds no receipt for any record")
    spool.keep_receipts(receipts)
    for row in rows:
        if row.id not in receipts:
            spool.postpone(row, UNCONFIRMED_PAUSE)


def _unwanted_keys(rows: list[Row], refusal: BackendError) -> list[set[str]]:
    """For each record, the metadata keys that the refusal is about."""
    metadata = [row.record.get("event_metadata", {}) for row in rows]
    # A structured detail may only be echoing the record, so a system counts as named in prose alone.
    prose = "" if refusal.detail.startswith(("{", "[")) else refusal.detail
    systems = [{"system_id"} if "system_id" in each and each["system_id"] in prose else set() for each in metadata]
    if any(systems) or "unsupported fields" not in refusal.detail:
        return systems
    named = re.search(r"unsupported fields: ([\w, ]+)", refusal.detail)
    for keys in [set(re.findall(r"\w+", named[1]))] if named else NEWER_FIELDS:
        if any(found := [keys & each.keys() for each in metadata]):
            return found
    return []
