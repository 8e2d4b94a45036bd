"""Verifies a job's artifacts. A manifest lists every file's hash, and a ledger receipt proves the manifest's hash."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from counterfoil.formats.receipt import Receipt, read_receipt
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.leaf import read_metadata
from counterfoil.ledger.verifier import Report, TrustAnchors

STATUS = "job.json"
MANIFEST = "manifest.json"
RECEIPT = "ledger_receipt.json"
_VERSION = 1


class _Manifest(Struct):
    version: int
    job_id: str
    sha256: dict[str, str]


def build_manifest(job_id: str, digests: Mapping[str, str]) -> bytes:
    covered = {path: digest for path, digest in digests.items() if path not in (MANIFEST, RECEIPT)}
    return json.dumps(msgspec.to_builtins(_Manifest(_VERSION, job_id, covered)), indent=2).encode()


def check_job_directory(directory: Path, trust: TrustAnchors) -> Report:
    if trust.kept:
        raise Unverifiable("A job's receipt has no proof for a saved checkpoint. An evidence bundle of the run does.")
    text = (directory / MANIFEST).read_bytes()
    receipt = read_receipt((directory / RECEIPT).read_bytes())
    size = _check_receipt(receipt, hashlib.sha256(text).hexdigest(), trust)
    manifest = msgspec.json.decode(text, type=_Manifest)
    if manifest.version != _VERSION:
        raise Unverifiable(f"Its manifest has version {manifest.version}. Upgrade Counterfoil.")
    for path, digest in manifest.sha256.items():
        _check_file(directory, path, digest)
    report = Report(size, 1, None)
    report.established.append(f"{len(manifest.sha256):,} files are as the ledger has them for {manifest.job_id}.")
    if trust.key:
        report.established.append("Its checkpoint is signed by the given key.")
    present = {
        os.path.relpath(Path(parent, name), directory) for parent, _, names in os.walk(directory) for name in names
    }
    if added := sorted(present - manifest.sha256.keys() - {MANIFEST, RECEIPT}):
        report.not_established.append(f"Files that the job did not leave: {', '.join(added[:10])}.")
    report.not_established += trust.caveats(size)
    return report


def _check_receipt(receipt: Receipt, manifest_digest: str, trust: TrustAnchors) -> int:
    """Verify the receipt, and return the size of its ledger."""
    checkpoint, leaf = receipt.check(trust)
    logged = read_metadata((receipt.parts.get("row") or "").encode()) if leaf.log_type == "audit" else {}
    if (logged.get("operation"), logged.get("manifest")) != ("job.publish", manifest_digest):
        raise Tampered(f"{MANIFEST} is not the one that the ledger holds.")
    return checkpoint.size


def _check_file(directory: Path, path: str, digest: str) -> None:
    if not (directory / path).is_file():
        raise Tampered(f"{path} is missing.")
    with (directory / path).open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            raise Tampered(f"{path} was changed.")
