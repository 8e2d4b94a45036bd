"""An upper bound on a request's input tokens that needs no tokenizer: no token is shorter than a byte."""

import re
from collections import Counter
from collections.abc import Iterator

from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, as_objects, as_text
from counterfoil.wire.request import ModelRequest

TOOL_PROMPT_TOKENS = 2000  # a provider adds up to this many itself, to explain tools to the model

_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_FILES = ("document", "file", "input_file", "input_audio")
_ATTACHMENT = re.compile(rb'"type"\s*:\s*"(?:%b)"' % "|".join(_IMAGES + _FILES).encode())
_FILE_BYTES_PER_TOKEN = 4
_MAX_DEPTH = 4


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
