"""A job's calls as the sidecar's three files. They come from the log, so they hold only what its settings keep.

Moves a job's directory to the artifact store, and has the ledger vouch for it.
"""

import hashlib
import os
import shutil
from functools import cached_property
from pathlib import Path

from counterfoil.access.secrets import ANY_KEY
from counterfoil.core import money
from counterfoil.core.errors import ConfigError
from counterfoil.core.usage import Usage
from counterfoil.evidence.proofs import ProofService
from counterfoil.formats.job_artifacts import MANIFEST, RECEIPT, STATUS, build_manifest
from counterfoil.formats.sidecar import PAYLOADS, STATS, SidecarFiles
from counterfoil.records.captured import CapturedCall
from counterfoil.records.record import Record
from counterfoil.runs import status as history
from counterfoil.runs.context import WorkerContext, job_logger
from counterfoil.runs.harbor.results import mask_keys
from counterfoil.runs.lease import JobLease
from counterfoil.runs.materialize import file_name
from counterfoil.runs.status import build_status
from counterfoil.sidecar.admission import SpendTracker
from counterfoil.sidecar.inference import Inference
from counterfoil.sidecar.settings import DEFAULT_CAP_USD, DEFAULT_PAYLOAD_BYTES
from counterfoil.store.content.blobs import Content, read_content
from counterfoil.store.database import Database
from counterfoil.store.jobs.artifacts import ArtifactStore, ArtifactStoreUnavailable
from counterfoil.store.jobs.rows import Job, TrialRow
from counterfoil.store.jobs.trial_keys import read_job_calls
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_object


def write_proxy_files(database: Database, job: Job, folder: Path) -> None:
    for name in (STATS, PAYLOADS):
        (folder / name).unlink(missing_ok=True)
    files = SidecarFiles(folder, DEFAULT_PAYLOAD_BYTES)
    tally = SpendTracker(job.id, DEFAULT_CAP_USD * money.PICO_PER_USD if job.budget is None else job.budget, None)
    for number, (call_id, record) in enumerate(read_job_calls(database, job), 1):
        inference = _inference(f"{job.id[-8:]}-{number}", record)
        with database.read() as connection:
            content = read_content(connection, call_id)
        if isinstance(content, Content):
            reply = CapturedCall(record, content.request.__bytes__, content.response.__bytes__).unstreamed_response()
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


class ArtifactPublisher:
    def __init__(self, worker: WorkerContext, claim: JobLease, folder: Path) -> None:
        self._worker = worker
        self._claim = claim
        self._folder = folder

    @cached_property
    def _artifact_store(self) -> ArtifactStore:
        return ArtifactStore(self._claim.job.shelf, self._worker.context.data_dir)

    def folder_of(self, trial: TrialRow) -> Path:
        return self._folder / f"{trial.id}-{file_name(trial.name)}-{file_name(trial.task)}"

    def mask_leftovers(self) -> None:
        """A worker that was killed masked nothing, and only it knew its trials' keys."""
        mask_keys(self._folder, ANY_KEY)

    def upload(self, trial: TrialRow) -> None:
        """At once, since the job may end on another worker. What fails here is tried again by `finish`."""
        self._claim.confirm()  # the folder of a worker that woke too late may be its successor's by now
        try:
            self._move(self.folder_of(trial))
        except (ArtifactStoreUnavailable, ConfigError) as error:
            job_logger(self._claim.job).warning("The files of %s stay on this worker for now. %s", trial.id, error)

    def discard(self, trial: TrialRow) -> None:
        if (folder := self.folder_of(trial)).exists():
            shutil.rmtree(folder)
        self._artifact_store.remove(self._name(folder))

    def finish(self, ended: Job) -> None:
        worker, claim = self._worker, self._claim
        self._folder.mkdir(parents=True, exist_ok=True)
        claim.with_retry(worker.context.await_records)
        claim.with_retry(lambda: write_proxy_files(worker.context.database, ended, self._folder))
        status = claim.write(lambda connection: build_status(connection, ended))
        self._publish(STATUS, jsontext.dumps(status))
        manifest = build_manifest(ended.id, self._digests())
        vouched = {"status": ended.status, "usage": status["usage"], "manifest": hashlib.sha256(manifest).hexdigest()}
        row_id = claim.write(lambda connection: history.audit(worker.context, connection, ended, "publish", **vouched))
        receipt = claim.with_retry(lambda: ProofService(worker.context, worker.checkpoints).receipt(row_id))
        self._publish(MANIFEST, manifest)
        self._publish(RECEIPT, jsontext.dumps(receipt | {"key": str(worker.checkpoints.key)}))

    def _digests(self) -> dict[str, str]:
        """Of what the store gives back."""
        digests = {}
        for path in self._artifact_store.sizes(job_id := self._claim.job.id):
            digest = hashlib.sha256()
            for chunk in self._artifact_store.chunks(f"{job_id}/{path}"):
                digest.update(chunk)
            digests[path] = digest.hexdigest()
        return digests

    def _publish(self, name: str, content: bytes) -> None:
        """With whatever else is still here."""
        self._folder.mkdir(exist_ok=True)
        (self._folder / name).write_bytes(content)
        self._move(self._folder)

    def _move(self, top: Path) -> None:
        """Only plain files: a link could lead anywhere on this machine."""
        if not top.exists():
            return
        for folder, _, names in os.walk(top):
            for path in (Path(folder, name) for name in names):
                if not path.is_symlink() and path.is_file():
                    self._artifact_store.put(path, self._name(path))
        shutil.rmtree(top)

    def _name(self, path: Path) -> str:
        inside = os.fsencode(path.relative_to(self._folder)).decode(errors="backslashreplace")
        return f"{self._claim.job.id}/{inside}"
