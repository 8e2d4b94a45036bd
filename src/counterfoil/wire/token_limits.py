"""Bounds a request's input tokens, and reads and lowers the number of output tokens that it allows.

The input bound needs no tokenizer: no token is shorter than a byte.
"""

import re
from collections import Counter
from collections.abc import Iterator

from counterfoil.profiles.models import ModelProfile
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, as_count, as_object, as_objects, as_text
from counterfoil.wire.request import ModelRequest

TOOL_PROMPT_TOKENS = 2000  # a provider adds up to this many itself, to explain tools to the model

_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_FILES = ("document", "file", "input_file", "input_audio")
_ATTACHMENT = re.compile(rb'"type"\s*:\s*"(?:%b)"' % "|".join(_IMAGES + _FILES).encode())
_FILE_BYTES_PER_TOKEN = 4
_MAX_DEPTH = 4

MIN_THINKING = 1024  # the lowest thinking budget that Anthropic accepts
_MIN_LIMIT = 16  # the lowest limit that the Responses API accepts
_USEFUL_TOKENS = 256


def request_bound(request: ModelRequest, image_tokens: int) -> int:
    """Return the most tokens in a request. An image counts as `image_tokens`, however many bytes it has."""
    if request.boundary:
        return len(as_text(request.get("prompt")).encode()) + request.body.count(b"; filename=") * image_tokens
    return token_bound(request.body, image_tokens) + TOOL_PROMPT_TOKENS * ("tools" in request.members)


def token_bound(text: bytes, image_tokens: int) -> int:
    """Return the most tokens in JSON text, which is a request or a part of one."""
    bound = len(text)
    if _ATTACHMENT.search(text):
        try:
            bound += sum(_corrections([jsontext.loads(text)], image_tokens))
        except BadJson:
            return bound  # too deep to look into, so all of it counts as text
    return bound


def split_parts(request: ModelRequest) -> Counter[tuple[str, bytes]]:
    """Count the request's fields, with each list split into its items. The next turn repeats most of them."""
    return Counter((name, part) for name, member in request.members.items() for part in jsontext.elements(member))


def _corrections(blocks: object, image_tokens: int, depth: int = 0) -> Iterator[int]:
    for block in as_objects(blocks):
        kind = block.get("type")
        if kind in _IMAGES:
            yield image_tokens - _inline_size(block)
        elif kind in _FILES:
            size = _inline_size(block)
            yield size // _FILE_BYTES_PER_TOKEN - size
        elif depth < _MAX_DEPTH:
            for name in ("messages", "input", "content", "output"):
                inner = block.get(name)
                if name != "input" or depth == 0:  # deeper down, it is a tool call's arguments
                    yield from _corrections([inner] if isinstance(inner, dict) else inner, image_tokens, depth + 1)


def _inline_size(block: dict[str, object]) -> int:
    parents = [parent for parent in (block, *as_objects(list(block.values()))) if parent.get("type") != "text"]
    return sum(
        len(as_text(parent.get(name))) for parent in parents for name in ("data", "url", "image_url", "file_data")
    )


class OutputLimit:
    """The top-level fields in which a protocol limits output. A protocol that nests its limit subclasses this."""

    def __init__(self, *fields: str) -> None:
        self._fields = fields

    def read(self, request: ModelRequest) -> int | None:
        """Return the request's highest limit, or None if it has none. To some servers, 0 or -1 means none."""
        limits = [as_count(limit) for limit in map(request.get, self._fields) if limit is not None]
        return max(filter(None, limits)) if limits and all(limits) else None

    def count_outputs(self, request: ModelRequest) -> int:
        """Return how many outputs the request asks for, each of which may reach the limit."""
        most = 1
        for name in ("n", "best_of"):
            if (count := request.get(name)) is not None:
                is_digits = isinstance(count, str) and count.isdecimal() and len(count) < 9  # lenient servers take "3"
                most = max(most, as_count(int(count) if is_digits else count) or 1)
        return most

    def lowest_useful(self, request: ModelRequest, limit: int) -> int:
        """Return how far `limit` can be lowered before the call is no longer worth making."""
        thinking = MIN_THINKING if _thinking_budget(request) else 0
        return min(limit, max(thinking + min(_USEFUL_TOKENS, limit // 2), _MIN_LIMIT))

    def lower(self, request: ModelRequest, body: bytes, limit: int, model: ModelProfile) -> bytes:
        """Return `body`, which is the request's after earlier edits, allowing at most `limit` tokens."""
        names = [name for name in self._fields if request.get(name) is not None]
        for name in names or [self._new_field(model)]:
            edit = jsontext.replace_member if name in request.members else jsontext.add_member
            body = edit(body, name, min(limit, as_count(request.get(name)) or limit))
        if _thinking_budget(request) >= limit:
            thinking = request.get("thinking") | {"budget_tokens": max(limit // 2, MIN_THINKING)}
            body = jsontext.replace_member(body, "thinking", thinking)
        return body

    def _new_field(self, model: ModelProfile) -> str:
        """Return the field to add to a request that has no limit."""
        return self._fields[0]


def _thinking_budget(request: ModelRequest) -> int:
    return as_count(as_object(request.get("thinking")).get("budget_tokens")) or 0
