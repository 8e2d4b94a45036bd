"""The artifacts phase: saves a job's files, and records their hashes in the ledger."""

import hashlib
import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from counterfoil.access.secrets import ANY_KEY
from counterfoil.core import money
from counterfoil.core.errors import ConfigError
from counterfoil.core.usage import Usage
from counterfoil.evidence.proofs import ProofService
from counterfoil.formats.job_artifacts import MANIFEST, RECEIPT, STATUS, build_manifest
from counterfoil.formats.sidecar import PAYLOADS, STATS, SidecarFiles
from counterfoil.records.record import CapturedCall, Record
from counterfoil.runs.context import WorkerContext, job_logger
from counterfoil.runs.harbor.tasks import file_name
from counterfoil.runs.harbor.transcripts import mask_transcripts
from counterfoil.runs.harbor.trial import mask_keys
from counterfoil.runs.lease import JobLease
from counterfoil.runs.status import audit_job, build_status
from counterfoil.sidecar.admission import SpendTracker
from counterfoil.sidecar.inference import Inference
from counterfoil.sidecar.settings import DEFAULT_CAP_USD, DEFAULT_PAYLOAD_BYTES
from counterfoil.store.content.blobs import Content, read_content
from counterfoil.store.database import Database
from counterfoil.store.jobs.artifacts import ArtifactStore, ArtifactStoreUnavailable, clear_for_replacement
from counterfoil.store.jobs.rows import Job, TrialRow, read_job_calls
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_object
from counterfoil.wire.registry import get_registry


@dataclass(eq=False)
class ArtifactPublisher:
    """Moves a job's files from this worker to the artifact store, with a manifest and a ledger receipt."""

    _worker: WorkerContext
    _lease: JobLease
    _directory: Path

    @cached_property
    def _artifact_store(self) -> ArtifactStore:
        return ArtifactStore(self._lease.job.shelf, self._worker.context.data_dir)

    def trial_dir(self, trial: TrialRow) -> Path:
        return self._directory / f"{trial.id}-{file_name(trial.name)}-{file_name(trial.task)}"

    def mask_leftovers(self) -> None:
        """Mask the files of a killed worker, which masked nothing and alone knew its trials' keys."""
        mask_keys(self._directory, ANY_KEY)
        for trial_directory in self._directory.glob("trial-*"):
            mask_transcripts(trial_directory, self._worker.privacy.current)

    def upload(self, trial: TrialRow) -> None:
        """Upload a trial's files now, as the job may end on another worker. `finish` retries what fails here."""
        self._lease.confirm()  # if this worker was stalled, the directory may belong to its successor by now
        mask_transcripts(self.trial_dir(trial), self._worker.privacy.current)
        try:
            self._move(self.trial_dir(trial))
        except (ArtifactStoreUnavailable, ConfigError) as error:
            job_logger(self._lease.job).warning("The files of %s stay on this worker for now. %s", trial.id, error)

    def discard(self, trial: TrialRow) -> None:
        if (directory := self.trial_dir(trial)).exists():
            shutil.rmtree(directory)
        clear_for_replacement(self._worker.context.database, self._artifact_store, self._artifact_name(directory))

    def finish(self, ended: Job) -> None:
        worker, lease = self._worker, self._lease
        self._directory.mkdir(parents=True, exist_ok=True)
        lease.with_retry(worker.context.await_records)
        lease.with_retry(lambda: write_proxy_files(worker.context.database, ended, self._directory))
        status = lease.write(lambda connection: build_status(connection, ended))
        self._publish(STATUS, jsontext.dumps(status))
        manifest = build_manifest(ended.id, self._digests())
        details = {"status": ended.status, "usage": status["usage"], "manifest": hashlib.sha256(manifest).hexdigest()}
        row_id = lease.write(lambda connection: audit_job(worker.context, connection, ended, "publish", **details))
        receipt = lease.with_retry(lambda: ProofService(worker.context, worker.checkpoints).receipt(row_id))
        self._publish(MANIFEST, manifest)
        self._publish(RECEIPT, jsontext.dumps(receipt))

    def _digests(self) -> dict[str, str]:
        """Return the SHA-256 of each of the job's files, as read back from the store."""
        digests = {}
        for path in self._artifact_store.sizes(job_id := self._lease.job.id):
            digest = hashlib.sha256()
            for chunk in self._artifact_store.chunks(f"{job_id}/{path}"):
                digest.update(chunk)
            digests[path] = digest.hexdigest()
        return digests

    def _publish(self, name: str, content: bytes) -> None:
        """Upload one new file, along with any others that are still on this worker."""
        self._directory.mkdir(exist_ok=True)
        (self._directory / name).write_bytes(content)
        self._move(self._directory)

    def _move(self, root: Path) -> None:
        """Upload and delete a directory. Links are skipped, because they could point anywhere on this machine."""
        if not root.exists():
            return
        for directory, _, names in os.walk(root):
            for path in (Path(directory, name) for name in names):
                if not path.is_symlink() and path.is_file():
                    self._artifact_store.put(path, self._artifact_name(path))
        shutil.rmtree(root)

    def _artifact_name(self, path: Path) -> str:
        relative = os.fsencode(path.relative_to(self._directory)).decode(errors="backslashreplace")
        return f"{self._lease.job.id}/{relative}"


def write_proxy_files(database: Database, job: Job, directory: Path) -> None:
    """Write a job's calls as the sidecar's three files. They come from the log, so they hold only what it stores."""
    for name in (STATS, PAYLOADS):
        (directory / name).unlink(missing_ok=True)
    files = SidecarFiles(directory, DEFAULT_PAYLOAD_BYTES)
    spend = SpendTracker(job.id, DEFAULT_CAP_USD * money.PICO_PER_USD if job.budget is None else job.budget, None)
    for number, (call_id, record) in enumerate(read_job_calls(database, job), 1):
        inference = _inference(f"{job.id[-8:]}-{number}", record)
        with database.read() as connection:
            content = read_content(connection, call_id)
        if isinstance(content, Content):
            response = CapturedCall(record, content.request.__bytes__, content.response.__bytes__).unstreamed_response()
            inference.received = jsontext.loads(content.request)
            inference.response = as_object(jsontext.loads(response)) or None
        has_succeeded = record.outcome == "success"
        spend.book(inference.cost or 0, inference.usage, record.model if has_succeeded else None)
        common = inference.common_fields(record.timestamp_us) | _id_fields(record)
        files.add_stats(common | inference.stats(spend.snapshot()) | _stats_fields(record))
        absence = {} if isinstance(content, Content) else {"content_absence": content}
        files.add_payload(common | absence, inference.received, None, inference.logged_response())
    with files.usage():
        files.replace_usage(spend.snapshot())


def _inference(seq: str, record: Record) -> Inference:
    return Inference(
        seq,
        is_chat=get_registry().operation_at(record.endpoint) != "embeddings",
        path=record.endpoint if get_registry().protocol_at(record.endpoint).chat_view else None,  # needed to read it
        status=(record.attempts[-1].status_code if record.attempts else None) or record.status_code,
        returned_status=record.status_code,
        error=record.error_message,
        usage=record.usage or Usage(),
        cost=record.cost.amount,
    )


def _id_fields(record: Record) -> JsonObject:
    return {
        "generation_id": record.attempts[-1].response_id if record.attempts else None,
        "request_id": record.request_id,
        "trial_id": (record.labels.agent_id or "").partition("/")[0],
    }


def _stats_fields(record: Record) -> JsonObject:
    """Return the fields that the sidecar reads from bodies, which a record has even when bodies are not stored."""
    served = record.attempts[-1].served_model if record.attempts else None
    vendor, slash, _ = (served or "").partition("/")
    return {
        "model": record.model,
        "routed_model": served,
        "provider": (slash and vendor) or record.provider or "unknown",
        "serving_provider": record.provider,
        "latency_ms": round(record.response_time_ms or 0),
    }
