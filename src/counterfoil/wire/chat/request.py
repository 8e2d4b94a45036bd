"""The edits of a Chat request: its output limit, and asking a stream to report usage."""

import re

from counterfoil.profiles.models import ModelProfile
from counterfoil.wire import jsontext, sse
from counterfoil.wire.jsontext import BadJson, as_object
from counterfoil.wire.output_limit import OutputLimit
from counterfoil.wire.request import ModelRequest

_HAS_USAGE = re.compile(rb'"usage"\s*:\s*\{')


class _ChatOutputLimit(OutputLimit):
    def _new_field(self, model: ModelProfile) -> str:
        return model.chat_limit_field


# `n_predict` is llama.cpp's, and overrides the others there.
OUTPUT_LIMIT = _ChatOutputLimit("max_tokens", "max_completion_tokens", "n_predict")


def with_usage_option(request: ModelRequest, body: bytes) -> bytes | None:
    """Return `body` with `stream_options.include_usage` set, or None if it needs no change."""
    if request.get("stream") is not True:
        return None
    if "stream_options" not in request.members:
        return jsontext.add_member(body, "stream_options", {"include_usage": True})
    options = request.get("stream_options")
    if not isinstance(options, dict | None) or as_object(options).get("include_usage") is True:
        return None
    return jsontext.replace_member(body, "stream_options", as_object(options) | {"include_usage": True})


def without_usage_chunk(events: bytes) -> bytes:
    """Remove the chunk that `with_usage_option` caused. Usage in a chunk that also has choices stays."""
    if not _HAS_USAGE.search(events):
        return events
    return b"".join(event for event in sse.split_events(events) if not _is_usage_chunk(event))


def _is_usage_chunk(event: bytes) -> bool:
    try:
        chunk = jsontext.load_object(next(sse.event_data(event), b""))
    except BadJson:
        return False
    return isinstance(chunk.get("usage"), dict) and not chunk.get("choices") and not chunk.get("error")
