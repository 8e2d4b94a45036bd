"""One page of a workspace's SDK records, as JSON or CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from counterfoil.canonical import canonical
from counterfoil.formats.bundle import Hash
from counterfoil.formats.spreadsheet import csv_lines, inert
from counterfoil.ledger.errors import Uncheckable
from counterfoil.ledger.sdk_chain import HASHED_FIELDS, Link

MAX_ROWS = 10_000
COLUMNS = (*HASHED_FIELDS, "created_at", "prev_hash", "chain_hash", "local_verdict")
_JSON_COLUMNS = ("client_seq", "token_count", "pii_signals", "event_metadata", "seq", "chain_version", "local_verdict")


class Page(Struct):
    from_seq: int | None = None
    to_seq: int | None = None
    prev_chain_hash: str | None = None
    complete: bool = True
    next_after_seq: int | None = None
    next: str | None = None
    max_rows_per_page: int = MAX_ROWS
    note: str | None = None


class Seal(Struct):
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
    org_id: str
    logs: list[Link]
    count: int | None = None
    page: Page | None = None
    ledger: Seal | None = None


def json_chunks(export: Export, lots: Iterable[list[Link]]) -> Iterator[bytes]:
    """With a record on each line."""
    head = {
        "org_id": export.org_id,
        "count": export.count,
        "page": export.page,
        "anchor": None,
        "ledger": export.ledger,
    }
    yield msgspec.json.encode(head)[:-1] + b',"logs":['
    for place, lot in enumerate(lots):
        yield (b",\n" if place else b"\n") + b",\n".join(map(msgspec.json.encode, lot))
    yield b"\n]}\n"


def csv_chunks(export: Export, lots: Iterable[list[Link]]) -> Iterator[bytes]:
    yield csv_lines([COLUMNS])
    for lot in lots:
        links = (link | {"org_id": export.org_id} for link in lot)
        yield csv_lines([_cell(name, link.get(name)) for name in COLUMNS] for link in links)


def is_export(start: bytes) -> bool:
    """From the first bytes of a file. An evidence bundle names its format before anything else."""
    text = _text_of(start, errors="ignore")
    return '"counterfoil-bundle"' not in text[:100] and any(name in text for name in ("org_id", "chain_hash"))


def read_export(data: bytes) -> Export:
    try:
        text = _text_of(data)
        return msgspec.json.decode(text, type=Export) if text.lstrip().startswith("{") else _from_csv(text)
    except (ValueError, msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise Uncheckable(f"It is not a whole export of SDK records: {str(error)[:200]}") from None


def _text_of(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)


def _cell(name: str, value: Any) -> str:
    if value is None:
        return ""
    # Inside JSON, a semicolon is the one thing that a spreadsheet could take for the start of a cell.
    return canonical(value).decode().replace(";", "\\u003b") if name in _JSON_COLUMNS else inert(value)


def _from_csv(text: str) -> Export:
    def value_of(name: str, cell: str | None) -> object:
        if not cell:
            return None
        return msgspec.json.decode(cell) if name in _JSON_COLUMNS else cell.removeprefix("'")

    csv.field_size_limit(len(text) + 1)
    separator = max(",;\t", key=text.strip().partition("\n")[0].count)  # a spreadsheet saves with its own
    rows = csv.DictReader(io.StringIO(text.strip(), newline=""), delimiter=separator, strict=True)
    if missing := [name for name in COLUMNS if name not in (rows.fieldnames or ())]:
        raise ValueError(f"it has no column `{missing[0]}`")
    filled = (row for row in rows if any((row[name] or "").strip() for name in COLUMNS))
    logs = [{name: value_of(name, row[name]) for name in COLUMNS} for row in filled]
    return Export(str(logs[0]["org_id"]) if logs else "", logs)
