"""Checks which models a request names, and rewrites it for the provider."""

from counterfoil.core.errors import HttpError
from counterfoil.sidecar.settings import Policy
from counterfoil.wire.jsontext import JsonObject

_CHAT_FIELDS = frozenset(
    {
        *("model", "models", "messages", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens"),
        *("stream", "tools", "tool_choice", "frequency_penalty", "presence_penalty", "stop", "n", "response_format"),
        *("seed", "reasoning"),
    }
)
_EMBEDDING_FIELDS = frozenset({"model", "models", "input", "encoding_format", "dimensions"})


def check_models(policy: Policy, request: JsonObject) -> None:
    others = request.get("models") or []
    for model in (request.get("model"), *(others if isinstance(others, list) else [others])):
        if not (isinstance(model, str) and model.strip()):
            raise HttpError(403, "missing_model", "The request must name a model.")
        # OpenRouter takes a variant such as `:nitro` for the same model.
        if policy.restricted_models & {(name := model.strip().lower()), name.partition(":")[0]}:
            raise HttpError(403, "model_not_allowed", f"The model `{model[:100]}` is restricted.")


def rewrite_request(policy: Policy, request: JsonObject, *, is_chat: bool) -> JsonObject:
    sent = {name: value for name, value in request.items() if name in (_CHAT_FIELDS if is_chat else _EMBEDDING_FIELDS)}
    if policy.provider_preferences is not None:
        sent["provider"] = policy.provider_preferences
    if is_chat:
        sent["stream"] = False  # the cost must be known before the agent gets a byte
        if policy.provider_preferences is not None:
            sent["usage"] = {"include": True}
        if policy.seed is not None:
            sent["seed"] = policy.seed
    return sent
