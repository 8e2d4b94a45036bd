"""Stored rows as the three JSON texts that a leaf commits to.

Old leaves must go on matching, so a column is never renamed, moved or given another type. A new one may be null.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import Table

from counterfoil.store.schema import request_logs, usage_records

DETAILS = request_logs.c.keys().index("details")
SEQUENCE = request_logs.c.keys().index("sequence_number")
CHAIN = slice(SEQUENCE, SEQUENCE + 3)  # with the two hashes

_encode = msgspec.json.Encoder().encode


def _shape(table: Table) -> type[Any]:
    return msgspec.defstruct(
        table.name, [(str(column.name), Any, None) for column in table.c], omit_defaults=True, gc=False
    )


_Usage, _Row = _shape(usage_records), _shape(request_logs)


class _Content(msgspec.Struct, omit_defaults=True):
    salt: bytes | None = None
    request: bytes | None = None
    response: bytes | None = None
    absence: str | None = None


def usage_part(row: Sequence[object]) -> bytes:
    return _encode(_Usage(*row))


def row_part(row: Sequence[object], details: bytes) -> bytes:
    """`details` is their JSON, which takes the place of the compressed value."""
    shaped = _Row(*row)
    shaped.details = msgspec.Raw(details)
    return _encode(shaped)


def content_part(salt: bytes | None, request: bytes | None, response: bytes | None, absence: str | None) -> bytes:
    """Takes the digests of the two bodies. The salt goes with them, so the leaf leaves nothing to guess from."""
    return _encode(_Content(salt, request, response, absence))
