"""The base class of meters, which read usage and status from a provider's response, streamed or not."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from msgspec.structs import replace

from counterfoil.core.usage import SideUsage, Usage
from counterfoil.profiles.providers import ProviderProfile
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_text
from counterfoil.wire.request import BYTES_PER_TOKEN

_LABELS = frozenset({"role", "type", "id", "channel", "status", "signature", "encrypted_content", "reasoning_details"})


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
        return replace(
            usage,
            prompt_tokens=usage.prompt_tokens or prompt_tokens,
            completion_tokens=max(usage.completion_tokens or 0, seen),
        )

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
