"""The base class of meters, which read usage and status from a provider's response, streamed or not.

`read_usage` reads the usage object that Chat, Responses, embeddings and images share. Its spellings are recognised for
every provider, since a proxy may hide who is behind it. A provider's profile can add its own, which take precedence.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Decimal
from typing import ClassVar

from msgspec.structs import replace

from counterfoil.core import money
from counterfoil.core.usage import SideUsage, Usage
from counterfoil.profiles.providers import ProviderProfile
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_count, as_object, as_text
from counterfoil.wire.request import BYTES_PER_TOKEN

_LABELS = frozenset({"role", "type", "id", "channel", "status", "signature", "encrypted_content", "reasoning_details"})

_PICO_PER_XAI_TICK = 100


class Meter(ABC):
    """Reads one response. It keeps counts and ids, but no content."""

    # Every event that can end or fail the stream contains one of these. Other events may be read later, in bulk.
    urgent: ClassVar[tuple[bytes, ...]]
    # A JSON object with none of these fields is not a response of this protocol.
    response_fields: ClassVar = frozenset(
        ("id", "object", "type", "usage", "error", "choices", "content", "output", "data")
    )

    response_id: str = ""
    model: str = ""
    service_tier: str = ""
    speed: str = ""

    usage: Usage | None = None
    side_usage: Sequence[SideUsage] = ()
    reported_cost: int | None = None
    usage_is_final = False
    has_uncounted_work = False  # the provider bills for something that no count covers

    is_unrecognised = False  # the body is a JSON object, but not a response
    failed = False  # the provider reported an error
    complete = False  # the stream may end here and still be whole
    ended = False  # the closing event has come, so a client may stop reading
    in_background = False  # the provider keeps working after the client disconnects
    is_settled = False  # a stored response has reached its final state
    item_ids: Sequence[str] = ()  # what a later request could refer to

    output_deltas = 0
    output_chars = 0

    def __init__(self, profile: ProviderProfile) -> None:
        self.profile = profile

    def read_body(self, body: bytes) -> None:
        """Read an unstreamed response. Raise `BadJson` if it is not a JSON object."""
        self.read_object(response := jsontext.load_object(body))
        self.is_unrecognised = self.response_fields.isdisjoint(response)
        self.usage_is_final = self.usage is not None

    @abstractmethod
    def read_object(self, response: JsonObject) -> None:
        """Read a decoded, unstreamed response."""

    @abstractmethod
    def read_event(self, event: JsonObject) -> None:
        """Read one decoded event of a stream."""

    def read_done(self) -> None:  # noqa: B027 - only Chat gives `[DONE]` a meaning
        """Read `data: [DONE]`."""

    def find_text(self, event: JsonObject) -> tuple[JsonObject, str] | None:  # noqa: B027 - optional
        """Return the object and the field with an event's text, if it adds nothing else and so can be coalesced."""

    def estimate(self, prompt_tokens: int, most_output: int | None = None) -> Usage | None:
        """Return usage with estimates for what the provider never counted. Each delta is at least one token."""
        usage, by_size = self.usage or Usage(), -(-self.output_chars // BYTES_PER_TOKEN)
        seen = max(self.output_deltas, min(by_size, most_output or by_size))
        completion = max(usage.completion_tokens or 0, seen)
        return replace(usage, prompt_tokens=usage.prompt_tokens or prompt_tokens, completion_tokens=completion)

    def identify(self, response: JsonObject) -> None:
        """Note the response's id, model and service tier."""
        # Azure opens its streams with a chunk whose id and model are empty.
        self.response_id = self.response_id or as_text(response.get("id"))
        self.model = self.model or as_text(response.get("model"))
        self.service_tier = as_text(response.get("service_tier")) or self.service_tier

    def count_output(self, chars: int) -> None:
        """Count one delta of output, for the time to the first token and for estimates."""
        if chars:
            self.output_deltas += 1
            self.output_chars += chars


def text_size(value: object) -> int:
    """Count the characters of model output in a delta or a message, without its labels and signatures."""
    size, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, dict):
            pending += [part for name, part in item.items() if name not in _LABELS]
        elif isinstance(item, list):
            pending += item
    return size


def read_usage(reported: JsonObject, profile: ProviderProfile) -> Usage | None:
    """Return the counts in a usage object, or None if it has no input, output or total count."""
    own = {name: n for name, path in profile.usage_fields.items() if (n := as_count(_find(reported, path))) is not None}
    prompt = own.get("prompt_tokens", _first_count(reported, "prompt_tokens", "input_tokens"))
    completion = own.get("completion_tokens", _first_count(reported, "completion_tokens", "output_tokens"))
    total = as_count(reported.get("total_tokens"))
    if prompt is None and completion is None and total is None:
        return None
    inputs = as_object(reported.get("prompt_tokens_details") or reported.get("input_tokens_details"))
    outputs = as_object(reported.get("completion_tokens_details") or reported.get("output_tokens_details"))
    usage = Usage(prompt_tokens=prompt, completion_tokens=completion)
    if inputs:
        usage.cache_read_tokens = as_count(inputs.get("cached_tokens"))
        usage.cache_write_tokens = as_count(inputs.get("cache_write_tokens"))
        usage.audio_input_tokens = as_count(inputs.get("audio_tokens"))
        usage.image_input_tokens = as_count(inputs.get("image_tokens"))
    if outputs:
        usage.reasoning_tokens = as_count(outputs.get("reasoning_tokens"))
        usage.audio_output_tokens = as_count(outputs.get("audio_tokens"))
        usage.image_output_tokens = as_count(outputs.get("image_tokens"))
    if usage.cache_read_tokens is None:
        usage.cache_read_tokens = _first_count(reported, "prompt_cache_hit_tokens", "num_cached_tokens")
    for name, count in own.items():
        setattr(usage, name, count)

    # Tokens that only the total shows: Voyage's input, Mistral's audio, Gemini's thinking.
    uncounted = (total or 0) - (prompt or 0) - (completion or 0)
    if uncounted > 0:
        if prompt is None or completion is None or uncounted == usage.audio_input_tokens:
            usage.prompt_tokens = (prompt or 0) + uncounted
        else:
            usage.completion_tokens = completion + uncounted
    return usage


def read_cost(reported: JsonObject, profile: ProviderProfile) -> int | None:
    """Return the cost that a usage object states, in picodollars, or None if it states none. Zero is a real cost."""
    if profile.cost_field and (own := _amount(_find(reported, profile.cost_field))) is not None:
        return own
    ticks = reported.get("cost_in_usd_ticks")
    if type(ticks) is int and 0 <= ticks * _PICO_PER_XAI_TICK <= money.MAX_AMOUNT:
        return ticks * _PICO_PER_XAI_TICK
    stated = reported.get("cost")
    cost = _amount(stated.get("total_cost") if isinstance(stated, dict) else stated)
    if cost is not None and reported.get("is_byok") is True:
        # With the user's own key, OpenRouter's `cost` is only its fee.
        upstream = _amount(as_object(reported.get("cost_details")).get("upstream_inference_cost"))
        return None if upstream is None else cost + upstream
    return cost


def _find(value: object, dotted_path: str) -> object:
    for name in dotted_path.split("."):
        value = as_object(value).get(name)
    return value


def _amount(usd: object) -> int | None:
    if isinstance(usd, bool) or not isinstance(usd, int | float) or not 0 <= usd <= 1_000_000:
        return None
    return money.from_usd(Decimal(repr(usd)))


def _first_count(reported: JsonObject, name: str, other_name: str) -> int | None:
    count = as_count(reported.get(name))
    return as_count(reported.get(other_name)) if count is None else count
