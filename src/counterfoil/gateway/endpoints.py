"""Every route that may reach a provider. What is not listed here does not."""

import re
from dataclasses import dataclass
from types import MappingProxyType

from counterfoil.core.errors import HttpError
from counterfoil.wire.protocols import CHAT, EMBEDDINGS, IMAGES, MESSAGES, RESPONSES, Protocol


@dataclass(frozen=True, slots=True)
class Endpoint:
    protocol: Protocol
    billed: bool = True
    needs_model: bool = True
    takes_forms: bool = False
    takes_output_limit: bool = True
    is_conversation: bool = False  # and so open to translation, smart routing and web search


CREATE_RESPONSE = Endpoint(RESPONSES, needs_model=False, is_conversation=True)
STORED_RESPONSE = Endpoint(RESPONSES, billed=False)
LIST_MODELS = Endpoint(CHAT, billed=False)
JUDGE = Endpoint(CHAT)
JUDGE_PATH = "/internal/routing-judge"  # in its row; nothing is served there

_POSTS = MappingProxyType(
    {
        "/v1/chat/completions": Endpoint(CHAT, is_conversation=True),
        "/v1/responses": CREATE_RESPONSE,
        "/v1/responses/compact": Endpoint(RESPONSES, takes_output_limit=False),
        "/v1/responses/input_tokens": Endpoint(RESPONSES, billed=False, needs_model=False),
        "/v1/messages": Endpoint(MESSAGES, is_conversation=True),
        "/v1/messages/count_tokens": Endpoint(MESSAGES, billed=False),
        "/v1/embeddings": Endpoint(EMBEDDINGS),
        "/v1/images/generations": Endpoint(IMAGES, needs_model=False),
        "/v1/images/edits": Endpoint(IMAGES, needs_model=False, takes_forms=True),
        "/v1/images/variations": Endpoint(IMAGES, needs_model=False, takes_forms=True),
    }
)
BILLED_PATHS = frozenset(path for path, endpoint in _POSTS.items() if endpoint.billed)
# The id may not hold anything that would lead to another path at the provider.
_STORED = re.compile(r"/v1/responses/(\w[\w.:=+-]{0,1023})(|/cancel|/input_items)", re.ASCII)
_STORED_METHODS = MappingProxyType({"": ("GET", "DELETE"), "/cancel": ("POST",), "/input_items": ("GET",)})


def find_endpoint(method: str, path: str) -> Endpoint:
    methods: tuple[str, ...]
    if path in _POSTS:
        endpoint, methods = _POSTS[path], ("POST",)
    elif path == "/v1/models" or path.startswith("/v1/models/"):
        endpoint, methods = LIST_MODELS, ("GET",)
    elif stored := _STORED.fullmatch(path):
        endpoint, methods = STORED_RESPONSE, _STORED_METHODS[stored[2]]
    elif path.startswith("/v1/v1/"):
        raise HttpError(404, "unknown_route", "The path has /v1 twice. Take /v1 off this client's base URL.")
    else:
        raise HttpError(404, "unknown_route", "Counterfoil does not meter this route, and so does not relay it.")
    if method in methods:
        return endpoint
    if endpoint is CREATE_RESPONSE and method == "GET":
        # Codex falls back from WebSockets to HTTP on this status.
        raise HttpError(426, "websocket_unsupported", "WebSockets are not served. POST to this route instead.")
    allowed = ", ".join(methods)
    raise HttpError(405, "method_not_allowed", f"This route takes {allowed}.", headers={"allow": allowed})


def route_of(path: str) -> str | None:
    """A model route's path, with a placeholder for whatever the caller chose."""
    if path in _POSTS or path == "/v1/models":
        return path
    if stored := _STORED.fullmatch(path):
        return f"/v1/responses/{{response_id}}{stored[2]}"
    return "/v1/models/{model}" if path.startswith("/v1/models/") else None


def stored_response_id(path: str) -> str:
    return path.split("/")[3]
