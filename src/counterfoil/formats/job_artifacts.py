"""Verifies a job's artifacts. A manifest lists every file's hash, and a ledger receipt proves the manifest's hash."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.leaf import Leaf, part_digest
from counterfoil.ledger.merkle import proves_inclusion
from counterfoil.ledger.verifier import Report, TrustAnchors, signed_checkpoint
from counterfoil.wire.jsontext import as_object

STATUS = "job.json"
MANIFEST = "manifest.json"
RECEIPT = "ledger_receipt.json"
_VERSION = 1


class _Manifest(Struct):
    version: int
    job_id: str
    sha256: dict[str, str]


class _Receipt(Struct):
    index: int
    leaf: bytes
    proof: list[bytes]
    checkpoint: str
    key: str
    parts: dict[str, str | None]


def build_manifest(job_id: str, digests: Mapping[str, str]) -> bytes:
    covered = {path: digest for path, digest in digests.items() if path not in (MANIFEST, RECEIPT)}
    return json.dumps(msgspec.to_builtins(_Manifest(_VERSION, job_id, covered)), indent=2).encode()


def check_job_directory(directory: Path, trust: TrustAnchors) -> Report:
    if trust.kept:
        raise Unverifiable("A job's receipt has no proof for a kept checkpoint. An evidence bundle of the run does.")
    text = (directory / MANIFEST).read_bytes()
    try:
        receipt = msgspec.json.decode((directory / RECEIPT).read_text(encoding="utf-8-sig"), type=_Receipt)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Unverifiable(f"{RECEIPT} is damaged.") from None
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


def _check_receipt(receipt: _Receipt, manifest_digest: str, trust: TrustAnchors) -> int:
    """Verify the receipt, and return the size of its ledger."""
    checkpoint, leaf = signed_checkpoint(receipt.key, receipt.checkpoint, trust), Leaf.decode(receipt.leaf)
    row = (receipt.parts.get("row") or "").encode()
    is_logged = proves_inclusion(receipt.proof, receipt.leaf, receipt.index, checkpoint.size, checkpoint.root)
    if not (is_logged and leaf and leaf.log_type == "audit" and leaf.row == part_digest(row)):
        raise Tampered("Its receipt does not fit its checkpoint.")
    logged = as_object(as_object(as_object(msgspec.json.decode(row)).get("details")).get("metadata"))
    if (logged.get("operation"), logged.get("manifest")) != ("job.publish", manifest_digest):
        raise Tampered(f"{MANIFEST} is not the one that the ledger holds.")
    return checkpoint.size


def _check_file(directory: Path, path: str, digest: str) -> None:
    if not (directory / path).is_file():
        raise Tampered(f"{path} is missing.")
    with (directory / path).open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            raise Tampered(f"{path} was changed.")
