"""What every protocol's meter learns from a reply, streamed or not."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from msgspec.structs import replace

from counterfoil.core.usage import SideUsage, Usage
from counterfoil.profiles.providers import ProviderProfile
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_text
from counterfoil.wire.request import BYTES_PER_TOKEN


class Meter(ABC):
    """Reads one reply. It keeps counts and ids, and no content."""

    # Every event that can end or fail the stream holds one of these. Other events may be read later, in bulk.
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
    has_uncounted_work = False  # billed, and in none of the counts

    is_nonsense = False  # a JSON object that is no reply of any kind
    failed = False  # the provider reported an error
    complete = False  # the stream may end here without having been cut
    ended = False  # the closing event has come, so a client may stop reading
    in_background = False  # the provider works on whether or not anyone listens
    is_settled = False  # a stored response has reached its final state
    item_ids: Sequence[str] = ()  # what a later request could refer to

    output_deltas = 0
    output_chars = 0

    def __init__(self, profile: ProviderProfile) -> None:
        self.profile = profile

    def read_body(self, body: bytes) -> None:
        """Reads a reply that is not a stream. Raises `BadJson` if it is no JSON object."""
        self.read_object(reply := jsontext.load_object(body))
        self.is_nonsense = self.response_fields.isdisjoint(reply)
        self.usage_is_final = self.usage is not None

    @abstractmethod
    def read_object(self, reply: JsonObject) -> None: ...

    @abstractmethod
    def read_event(self, event: JsonObject) -> None: ...

    def read_done(self) -> None:  # noqa: B027 - only Chat gives `[DONE]` a meaning
        """Reads `data: [DONE]`."""

    def find_text(self, event: JsonObject) -> tuple[JsonObject, str] | None:  # noqa: B027 - not every protocol has such
        """Where its text stands, if an event like it would add nothing else: the object, and the name in it."""

    def estimate(self, prompt_tokens: int, most_output: int | None = None) -> Usage | None:
        """Fills in what the provider never counted. A delta is at least one token, whatever the limit."""
        usage, by_size = self.usage or Usage(), -(-self.output_chars // BYTES_PER_TOKEN)
        seen = max(self.output_deltas, min(by_size, most_output or by_size))
        return replace(
            usage,
            prompt_tokens=usage.prompt_tokens or prompt_tokens,
            completion_tokens=max(usage.completion_tokens or 0, seen),
        )

    def identify(self, reply: JsonObject) -> None:
        # Azure opens its streams with a chunk whose id and model are empty.
        self.response_id = self.response_id or as_text(reply.get("id"))
        self.model = self.model or as_text(reply.get("model"))
        self.service_tier = as_text(reply.get("service_tier")) or self.service_tier

    def count_output(self, chars: int) -> None:
        if chars:
            self.output_deltas += 1
            self.output_chars += chars


_LABELS = frozenset({"role", "type", "id", "channel", "status", "signature", "encrypted_content", "reasoning_details"})


def text_size(value: object) -> int:
    """The characters of model output in a delta or a message, without its labels and signatures."""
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
