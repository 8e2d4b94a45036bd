"""Describes one request to the sidecar, for its lines in the stats file and the payload file."""

import time
from dataclasses import dataclass, field

from counterfoil.core import money
from counterfoil.core.clock import to_datetime
from counterfoil.core.usage import Usage
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text

_MAX_ERROR = 200
_MAX_NAME = 256


@dataclass
class Inference:
    """One request and its outcome. All of its text has passed the privacy filter."""

    seq: str
    is_chat: bool
    began: float = field(default_factory=time.monotonic)
    received: object = None
    sent: JsonObject | None = None
    response: JsonObject | None = None
    status: int = 0  # the provider's, or the sidecar's own if the provider sent none
    returned_status: int = 0
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    cost: int | None = 0
    is_completed: bool = False

    @property
    def model(self) -> str | None:
        return _name(as_object(self.received).get("model"))

    @property
    def routed_model(self) -> str | None:
        return _name(as_object(self.response).get("model"))

    def common_fields(self, time_us: int) -> JsonObject:
        """Return the fields that the stats line and the payload line both have."""
        return {
            "seq": self.seq,
            "timestamp": to_datetime(time_us).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "endpoint": "chat" if self.is_chat else "embedding",
            "status_code": self.status,
            **({} if self.returned_status == self.status else {"returned_status_code": self.returned_status}),
            "generation_id": _name(as_object(self.response).get("id")),
            "error": self.error and self.error[:_MAX_ERROR],
        }

    def stats(self, snapshot: JsonObject) -> JsonObject:
        response = as_object(self.response)
        vendor, slash, _ = (self.routed_model or "").partition("/")
        first_choice = next(iter(as_objects(response.get("choices"))), {})
        return {
            "model": self.model,
            "routed_model": self.routed_model,
            "provider": (slash and vendor) or _name(response.get("provider")) or "unknown",
            "serving_provider": _name(response.get("provider")),
            "prompt_tokens": self.usage.prompt_tokens or 0,
            "completion_tokens": self.usage.completion_tokens or 0,
            "cached_tokens": self.usage.cache_read_tokens,
            "reasoning_tokens": self.usage.reasoning_tokens,
            "finish_reason": _name(first_choice.get("finish_reason")),
            "cost_usd": money.to_usd(self.cost),
            "total_cost_usd": snapshot["total_cost_usd"],
            "budget_remaining_usd": snapshot["budget_remaining_usd"],
            "latency_ms": round((time.monotonic() - self.began) * 1000),
        }

    def logged_response(self) -> JsonObject | None:
        if self.is_chat or self.response is None or not isinstance(items := self.response.get("data"), list):
            return self.response
        return self.response | {"data": list(map(_without_vector, items))}


def _without_vector(item: object) -> object:
    if isinstance(item, dict) and isinstance(vector := item.get("embedding"), list | str):
        return item | {"embedding": {"dims" if isinstance(vector, list) else "base64_chars": len(vector)}}
    return item


def _name(value: object) -> str | None:
    return as_text(value)[:_MAX_NAME] or None
