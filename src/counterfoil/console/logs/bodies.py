"""A stored body as much as a page can take of it, or the reason why there is none."""

import json
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from counterfoil.console.wording import size
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, as_count, as_object

_MAX_MARKER_BYTES = 80
_MAX_RAW_CHARACTERS = 100_000
_GLIMPSE_BYTES = 200


class Gap(NamedTuple):
    """What stands in place of a body."""

    name: str
    why: str


_GAPS = MappingProxyType(
    {
        "_bodies_disabled": Gap("Bodies off", "Bodies were not being kept at the time."),
        "_sampled_out": Gap("Sampled out", "Sampling left it out. The header x-log-full: true keeps a call's bodies."),
        "_truncated": Gap("Too large", "At {size}, it was over the limit for a logged body."),
        "_erased": Gap("Erased", "An admin erased it. The row and its receipt remain."),
        "_expired": Gap("Expired", "It was past its retention."),
        "$binary": Gap("Binary", "It was {size} of binary data, which is not kept."),
        "_assembled": Gap("Not rebuilt", "It was a stream that could not be put together again."),
        "_capture_failed": Gap("Not captured", "The gateway failed to keep it. Its output says why."),
    }
)


class Excerpt(NamedTuple):
    text: str
    is_cut: bool


def gap_in(body: msgspec.Raw | None) -> Gap | None:
    """A body that has such a field among others is no marker."""
    fields = as_object(jsontext.loads(body)) if body and len(body) <= _MAX_MARKER_BYTES else {}
    match [*fields.keys() - {"size", "streaming"}]:
        case [marker] if gap := _GAPS.get(marker):
            return gap._replace(why=gap.why.format(size=size(as_count(fields.get("size")) or 0)))
    return None


def is_absent(body: msgspec.Raw | None) -> bool:
    return body is None or body == msgspec.Raw(b"null")


def glimpse(body: msgspec.Raw) -> tuple[str, Gap | None]:
    """For a cell of a table."""
    text = b"" if is_absent(body) else bytes(body)
    start = jsontext.loads(text) if text.startswith(b'"') else text[:_GLIMPSE_BYTES].decode(errors="ignore")
    return start, gap_in(body)


def laid_out(body: msgspec.Raw) -> Excerpt:
    """Indenting stops at the limit: deep nesting would make a small body huge. A raw stream keeps its lines."""
    try:
        value = jsontext.loads(body)
        text = value if isinstance(value, str) else _indented_start(value)
    except (BadJson, RecursionError):
        text = bytes(body).decode(errors="replace")
    return Excerpt(text[:_MAX_RAW_CHARACTERS], len(text) > _MAX_RAW_CHARACTERS)


def _indented_start(value: object) -> str:
    pieces, length = [], 0
    for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        pieces.append(piece)
        if (length := length + len(piece)) > _MAX_RAW_CHARACTERS:
            break
    return "".join(pieces)
