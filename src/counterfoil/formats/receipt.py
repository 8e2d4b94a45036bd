"""The receipt of one record, and its verification, which needs nothing but the file."""

import json
import re
from typing import Any

import msgspec
from msgspec import Struct

from counterfoil.core import money
from counterfoil.core.clock import iso
from counterfoil.ledger.checkpoint import Checkpoint
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.leaf import PART_LABELS, PART_NAMES, Leaf, PartName, part_digest
from counterfoil.ledger.merkle import proves_inclusion
from counterfoil.ledger.verifier import Report, TrustAnchors, signed_checkpoint

VERSION = 1

_SHOWN = ("model", "provider", "status_code", "prompt_tokens", "completion_tokens", "correlation_id")


class Receipt(Struct, forbid_unknown_fields=True):
    """A record's parts, the leaf that hashes them, and the path from that leaf to a signed checkpoint."""

    index: int
    leaf: bytes
    proof: list[bytes]
    checkpoint: str
    parts: dict[PartName, str | None]
    key: str | None = None  # the first release left out this field and the next
    version: int = VERSION

    def check(self, trust: TrustAnchors) -> tuple[Checkpoint, Leaf]:
        """Raise `Tampered` unless its parts are in the ledger of its checkpoint."""
        key = self.key or (trust.key and str(trust.key))
        checkpoint = signed_checkpoint(key, self.checkpoint, trust) if key else _unsigned(self.checkpoint)
        leaf = Leaf.decode(self.leaf)
        if not (leaf and proves_inclusion(self.proof, self.leaf, self.index, checkpoint.size, checkpoint.root)):
            raise Tampered("The receipt does not fit its checkpoint.")
        for name in PART_NAMES:
            part = self.parts.get(name)
            # A purge may have removed the other parts, but a receipt is only given for a usage record.
            if (part is not None or name == "usage") and part_digest((part or "").encode()) != getattr(leaf, name):
                raise Tampered(f"The {PART_LABELS[name]} in the receipt was changed.")
        return checkpoint, leaf


def is_receipt(start: bytes) -> bool:
    """Tell from a file's first bytes whether it is a receipt. An export's records may have fields of any name."""
    fields = set(re.findall(r'"(parts|logs|format)"\s*:', start.decode(json.detect_encoding(start), "ignore")))
    return fields == {"parts"}


def read_receipt(data: bytes) -> Receipt:
    try:
        fields = msgspec.json.decode(data.decode(json.detect_encoding(data)), type=dict[str, Any])
        if fields.get("version", VERSION) != VERSION:
            raise Unverifiable(f"It is a receipt of version {fields['version']}. Upgrade Counterfoil.")
        return msgspec.convert(fields, Receipt)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unverifiable(f"The receipt is cut short or damaged: {str(error)[:200]}") from None


def check_receipt(data: bytes, trust: TrustAnchors) -> Report:
    receipt = read_receipt(data)
    checkpoint, leaf = receipt.check(trust)
    if trust.kept and trust.kept.size != checkpoint.size:
        raise Unverifiable("A receipt has no proof for a saved checkpoint of another size. An evidence bundle does.")
    if trust.kept and trust.kept.root != checkpoint.root:
        raise Tampered("Its checkpoint differs from the saved checkpoint of the same size.")
    usage = msgspec.json.decode(receipt.parts["usage"] or "")
    facts = [f"{name} {usage[name]}" for name in _SHOWN if name in usage]
    cost = f"{money.to_usd(usage['cost']):.12f}".rstrip("0").rstrip(".") if "cost" in usage else "unknown"
    report = Report(checkpoint.size, 1, None)
    report.established += [
        f"Entry {receipt.index} is the request {usage['request_id']}, of {iso(leaf.timestamp_us)}.",
        f"It has {', '.join(facts)} and cost_usd {cost}.",
    ]
    if trust.key:
        report.established.append("Its checkpoint is signed by the given key.")
    if receipt.parts.get("row") is None:
        report.not_established.append("Anything about its log row, which the receipt does not have.")
    report.not_established += trust.caveats(checkpoint.size)
    return report


def _unsigned(note: str) -> Checkpoint:
    try:
        return Checkpoint.parse(note)
    except Unverifiable:
        raise Tampered("Its checkpoint is damaged.") from None
