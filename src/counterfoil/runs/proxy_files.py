"""A job's calls as the sidecar's three files. They come from the log, so they hold only what its settings keep."""

from pathlib import Path

from counterfoil import money
from counterfoil.formats.sidecar_files import PAYLOADS, STATS, SidecarFiles
from counterfoil.records.kept import KeptCall
from counterfoil.records.record import Record
from counterfoil.sidecar.inference import Inference
from counterfoil.sidecar.settings import DEFAULT_CAP_USD, DEFAULT_PAYLOAD_BYTES
from counterfoil.sidecar.tally import Tally
from counterfoil.store.content import Content, read_content
from counterfoil.store.database import Database
from counterfoil.store.jobs.calls import calls_of
from counterfoil.store.jobs.rows import Job
from counterfoil.usage import Usage
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_object


def write_proxy_files(database: Database, job: Job, folder: Path) -> None:
    for name in (STATS, PAYLOADS):
        (folder / name).unlink(missing_ok=True)
    files = SidecarFiles(folder, DEFAULT_PAYLOAD_BYTES)
    tally = Tally(job.id, DEFAULT_CAP_USD * money.PICO_PER_USD if job.budget is None else job.budget, None)
    for number, (call_id, record) in enumerate(calls_of(database, job), 1):
        inference = _inference(f"{job.id[-8:]}-{number}", record)
        with database.read() as connection:
            content = read_content(connection, call_id)
        if isinstance(content, Content):
            reply = KeptCall(record, content.request.__bytes__, content.response.__bytes__).reply()
            inference.received = jsontext.loads(content.request)
            inference.response = as_object(jsontext.loads(reply)) or None
        is_answered = record.outcome == "success"
        tally.book(inference.cost or 0, inference.usage, record.model if is_answered else None)
        head = inference.head(record.timestamp_us) | _head(record)
        files.add_stats(head | inference.stats(tally.snapshot()) | _stats(record))
        absence = {} if isinstance(content, Content) else {"content_absence": content}
        files.add_payload(head | absence, inference.received, None, inference.logged_response())
    with files.usage():
        files.replace_usage(tally.snapshot())


def _inference(seq: str, record: Record) -> Inference:
    return Inference(
        seq,
        is_chat=not record.endpoint.endswith("/embeddings"),
        status=(record.attempts[-1].status_code if record.attempts else None) or record.status_code,
        returned_status=record.status_code,
        error=record.error_message,
        usage=record.usage or Usage(),
        cost=record.cost.amount,
    )


def _head(record: Record) -> JsonObject:
    return {
        "generation_id": record.attempts[-1].response_id if record.attempts else None,
        "request_id": record.request_id,
        "trial_id": (record.labels.agent_id or "").partition("/")[0],
    }


def _stats(record: Record) -> JsonObject:
    """What the sidecar reads from the bodies, and a row knows without them."""
    served = record.attempts[-1].served_model if record.attempts else None
    vendor, slash, _ = (served or "").partition("/")
    return {
        "model": record.model,
        "routed_model": served,
        "provider": (slash and vendor) or record.provider or "unknown",
        "serving_provider": record.provider,
        "latency_ms": round(record.response_time_ms or 0),
    }
