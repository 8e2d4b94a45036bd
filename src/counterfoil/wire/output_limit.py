"""How much output a request allows, and the same request allowing less."""

from types import MappingProxyType

from counterfoil.config.types import ProtocolName
from counterfoil.profiles.models import ModelProfile
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import as_count, as_object
from counterfoil.wire.request import ModelRequest

_FIELDS: MappingProxyType[ProtocolName, tuple[str, ...]] = MappingProxyType(
    {
        # `n_predict` is llama.cpp's, and overrides the others there.
        "chat": ("max_tokens", "max_completion_tokens", "n_predict"),
        "responses": ("max_output_tokens",),
        "messages": ("max_tokens",),
    }
)
_USEFUL_TOKENS = 256
_LEAST_LIMIT = 16  # that the Responses API takes
LEAST_THINKING = 1024  # that Anthropic takes


def stated_limit(request: ModelRequest, protocol: ProtocolName) -> int | None:
    """The highest of its limits. To some servers 0 or -1 means none, so that is how they are taken."""
    limits = [as_count(limit) for limit in map(request.get, _FIELDS[protocol]) if limit is not None]
    return max(filter(None, limits)) if limits and all(limits) else None


def answers_wanted(request: ModelRequest) -> int:
    """Lenient servers take "3" for 3."""
    most = 1
    for name in ("n", "best_of"):
        if (count := request.get(name)) is not None:
            is_digits = isinstance(count, str) and count.isdecimal() and len(count) < 9
            most = max(most, as_count(int(count) if is_digits else count) or 1)
    return most


def fewest_useful(request: ModelRequest, limit: int) -> int:
    thinking = LEAST_THINKING if _thinking_budget(request) else 0
    return min(limit, max(thinking + min(_USEFUL_TOKENS, limit // 2), _LEAST_LIMIT))


def lowered(request: ModelRequest, body: bytes, protocol: ProtocolName, limit: int, model: ModelProfile) -> bytes:
    names = [name for name in _FIELDS[protocol] if request.get(name) is not None]
    if not names:
        names = [model.chat_limit_field if protocol == "chat" else _FIELDS[protocol][0]]
    for name in names:
        edit = jsontext.replace_member if name in request.members else jsontext.add_member
        body = edit(body, name, min(limit, as_count(request.get(name)) or limit))
    if _thinking_budget(request) >= limit:
        thinking = request.get("thinking") | {"budget_tokens": max(limit // 2, LEAST_THINKING)}
        body = jsontext.replace_member(body, "thinking", thinking)
    return body


def _thinking_budget(request: ModelRequest) -> int:
    return as_count(as_object(request.get("thinking")).get("budget_tokens")) or 0
