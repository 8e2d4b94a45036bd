"""The export of a workspace's SDK records as JSON or CSV, and its verification, which needs nothing but the file."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from counterfoil.core.text import canonical
from counterfoil.formats.bundle import Hash
from counterfoil.formats.spreadsheet import csv_lines, escape_formulas
from counterfoil.ledger.chains import SDK_FIELDS, SDK_VERSION, BrokenChain, ChainHead, Link
from counterfoil.ledger.checkpoint import Checkpoint
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.leaf import Leaf, part_digest
from counterfoil.ledger.merkle import Frontier, cover, proves_inclusion
from counterfoil.ledger.verifier import Report, TrustAnchors, signed_checkpoint
from counterfoil.wire.jsontext import as_object

MAX_ROWS = 10_000
COLUMNS = (*SDK_FIELDS, "created_at", "prev_hash", "chain_hash", "local_verdict")
_JSON_COLUMNS = ("client_seq", "token_count", "pii_signals", "event_metadata", "seq", "chain_version", "local_verdict")


class Page(Struct):
    """Which part of the chain an export holds, and where the next page starts."""

    from_seq: int | None = None
    to_seq: int | None = None
    prev_chain_hash: str | None = None
    complete: bool = True
    next_after_seq: int | None = None
    next: str | None = None
    max_rows_per_page: int = MAX_ROWS
    note: str | None = None


class LedgerProof(Struct):
    """The ledger's receipt for the last record, whose hash depends on every record before it."""

    key: str
    checkpoint: str
    index: Annotated[int, Meta(ge=0, le=2**62)]
    leaf: bytes
    row: str
    proof: list[Hash]
    kept_size: int | None = None
    kept_proof: list[Hash] = []  # the subtrees that cover the ledger up to `kept_size`, and then the rest


class Export(Struct):
    """One page of a workspace's SDK records, with the ledger's proof if it has one."""

    org_id: str
    logs: list[Link]
    count: int | None = None
    page: Page | None = None
    ledger: LedgerProof | None = None


def json_chunks(export: Export, batches: Iterable[list[Link]]) -> Iterator[bytes]:
    """Encode an export as JSON, with one record on each line."""
    fields = {"org_id": export.org_id, "count": export.count, "page": export.page}
    yield msgspec.json.encode(fields | {"anchor": None, "ledger": export.ledger})[:-1] + b',"logs":['
    for index, batch in enumerate(batches):
        yield (b",\n" if index else b"\n") + b",\n".join(map(msgspec.json.encode, batch))
    yield b"\n]}\n"


def csv_chunks(export: Export, batches: Iterable[list[Link]]) -> Iterator[bytes]:
    yield csv_lines([COLUMNS])
    for batch in batches:
        links = (link | {"org_id": export.org_id} for link in batch)
        yield csv_lines([_cell(name, link.get(name)) for name in COLUMNS] for link in links)


def is_export(start: bytes) -> bool:
    """Tell from a file's first bytes whether it is an export. An evidence bundle names its own format first."""
    text = _decode_text(start, errors="ignore")
    is_bundle = '"counterfoil-bundle"' in text[:100] or '\n{"type":"' in text  # its first line may be damaged
    return not is_bundle and any(name in text for name in ("org_id", "chain_hash"))


def read_export(data: bytes) -> Export:
    try:
        text = _decode_text(data)
        return msgspec.json.decode(text, type=Export) if text.lstrip().startswith("{") else _from_csv(text)
    except (ValueError, msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise Unverifiable(f"It is not a whole export of SDK records: {str(error)[:200]}") from None


def _decode_text(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)


def _cell(name: str, value: Any) -> str:
    if value is None:
        return ""
    # Inside JSON, a semicolon is the one thing that a spreadsheet could take for the start of a cell.
    return canonical(value).decode().replace(";", "\\u003b") if name in _JSON_COLUMNS else escape_formulas(value)


def _from_csv(text: str) -> Export:
    def parse_cell(name: str, cell: str | None) -> object:
        if not cell:
            return None
        return msgspec.json.decode(cell) if name in _JSON_COLUMNS else cell.removeprefix("'")

    csv.field_size_limit(len(text) + 1)
    separator = max(",;\t", key=text.strip().partition("\n")[0].count)  # a spreadsheet saves with its own
    rows = csv.DictReader(io.StringIO(text.strip(), newline=""), delimiter=separator, strict=True)
    if missing := [name for name in COLUMNS if name not in (rows.fieldnames or ())]:
        raise ValueError(f"it has no column `{missing[0]}`")
    filled = (row for row in rows if any((row[name] or "").strip() for name in COLUMNS))
    logs = [{name: parse_cell(name, row[name]) for name in COLUMNS} for row in filled]
    return Export(str(logs[0]["org_id"]) if logs else "", logs)


def check_export(data: bytes, trust: TrustAnchors) -> Report:
    export = read_export(data)
    head = _walk(export)
    first = head.seq - len(export.logs) + 1
    report = Report(len(export.logs), len(export.logs), None)
    report.established.append(f"Records {first:,} to {head.seq:,} are one unbroken chain.")
    if export.ledger:
        _check_ledger_proof(export.ledger, head, trust)
        report.established.append("They are in the ledger of its checkpoint.")
        if trust.key:
            report.established.append("Its checkpoint is signed by the given key.")
        if trust.kept:
            report.established.append(
                f"That ledger starts with the {trust.kept.size:,} entries of the saved checkpoint."
            )
        report.not_established += trust.caveats(export.ledger.index + 1)
    elif trust.key or trust.kept:
        raise Unverifiable("It has no `ledger` part to check against a key or a checkpoint. An export as JSON has one.")
    else:
        report.not_established.append("That it was not written anew, or cut short. That takes JSON, with its `ledger`.")
    if any(link.get("local_verdict") is None for link in export.logs):
        report.not_established.append("The verdicts that it leaves out.")
    if first > 1:
        report.not_established.append(f"What the records before {first:,} hold. They are on earlier pages.")
    report.not_established.append("That no records follow, and the times in `created_at`, which the chain leaves out.")
    return report


def _walk(export: Export) -> ChainHead:
    if not export.logs and not export.count:
        raise Unverifiable("It holds no records, and so shows nothing.")
    if export.count not in (None, len(export.logs)):
        raise Tampered(f"It has {len(export.logs):,} records, and says that it has {export.count:,}.")
    if not any(link.get("chain_version") == SDK_VERSION for link in export.logs):
        raise Unverifiable(f"Its records are not of chain version {SDK_VERSION}.")
    page, first = export.page, export.logs[0]
    seq, previous = (page.from_seq, page.prev_chain_hash) if page else (first.get("seq"), first.get("prev_hash"))
    head = (
        ChainHead(seq - 1, previous) if isinstance(seq, int) and seq > 1 and isinstance(previous, str) else ChainHead()
    )
    for link in export.logs:
        if link.setdefault("org_id", export.org_id) != export.org_id:
            raise BrokenChain(head.seq + 1, "is of another workspace")
        head.follow(link)
    if page and page.to_seq != head.seq:
        raise Tampered(f"It ends at record {head.seq:,}, and says that it ends at another.")
    return head


def _check_ledger_proof(ledger: LedgerProof, head: ChainHead, trust: TrustAnchors) -> None:
    checkpoint, leaf = signed_checkpoint(ledger.key, ledger.checkpoint, trust), Leaf.decode(ledger.leaf)
    is_logged = proves_inclusion(ledger.proof, ledger.leaf, ledger.index, checkpoint.size, checkpoint.root)
    if not (is_logged and leaf and leaf.log_type == "sdk" and leaf.row == part_digest(ledger.row.encode())):
        raise Tampered("Its proof does not fit its checkpoint.")
    logged = msgspec.json.decode(ledger.row)
    for name in ("details", "metadata", "sdk_record"):
        logged = as_object(logged).get(name)
    if as_object(logged).get("chain_hash") != head.hash:
        raise Tampered("Its last record is not the one that the ledger holds. It was written anew, or cut short.")
    if trust.kept:
        _check_consistency(ledger, trust.kept, checkpoint)


def _check_consistency(ledger: LedgerProof, kept: Checkpoint, checkpoint: Checkpoint) -> None:
    if (kept.size, kept.root) == (checkpoint.size, checkpoint.root):
        return
    if kept.size > checkpoint.size:
        raise Unverifiable("Its checkpoint is smaller than the kept one. If a new export's is too, that is a rollback.")
    if kept.size < checkpoint.size and ledger.kept_size != kept.size:
        raise Unverifiable(f"It holds no proof for the saved checkpoint. Export it again with kept_size={kept.size}.")
    tree, hashes = Frontier(), iter(ledger.kept_proof)
    for target in (kept, checkpoint):
        for subtree, digest in zip(cover(tree.size, target.size), hashes, strict=False):
            tree.add(digest, subtree.level)
        if (tree.size, tree.root) != (target.size, target.root):
            raise Tampered("Its ledger does not start with the entries of the saved checkpoint.")
