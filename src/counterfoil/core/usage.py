"""Token usage, in the same terms for every protocol."""

from collections.abc import Iterable
from typing import Literal

import msgspec

Bucket = Literal[
    "input",
    "cache_read",
    "cache_write",
    "cache_write_1h",
    "audio_input",
    "image_input",
    "output",
    "reasoning",
    "audio_output",
    "image_output",
    "web_search",
    "file_search",
    "image",
    "request",
]


def known_sum(counts: Iterable[int | None]) -> int | None:
    """Sum the counts that are known. Return None if none is."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


class Usage(msgspec.Struct, omit_defaults=True):
    """Prompt and completion tokens with their breakdown, as the provider reported them. None means not reported."""

    prompt_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None  # a part of cache_write_tokens
    audio_input_tokens: int | None = None
    image_input_tokens: int | None = None

    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    audio_output_tokens: int | None = None
    image_output_tokens: int | None = None

    web_searches: int | None = None
    images: int | None = None

    @classmethod
    def total(cls, usages: "list[Usage]") -> "Usage | None":
        if not usages:
            return None
        columns = zip(*map(msgspec.structs.astuple, usages), strict=True)
        return cls(*(known_sum(column) for column in columns))

    def buckets(self) -> dict[Bucket, int]:
        """Split the usage into buckets that do not overlap, leaving out empty ones.

        Providers sometimes report parts that exceed their total, so no remainder may go below zero.
        """
        read, written = self.cache_read_tokens or 0, self.cache_write_tokens or 0
        uncached = max((self.prompt_tokens or 0) - read - written, 0)
        buckets: dict[Bucket, int] = {"cache_read": read} if read else {}
        media: tuple[tuple[Bucket, int | None], ...]
        if written:
            _divide(buckets, written, "cache_write", ("cache_write_1h", self.cache_write_1h_tokens))
        if uncached:
            media = ("audio_input", self.audio_input_tokens), ("image_input", self.image_input_tokens)
            _divide(buckets, uncached, "input", *media)
        if self.completion_tokens:
            media = ("audio_output", self.audio_output_tokens), ("image_output", self.image_output_tokens)
            _divide(buckets, self.completion_tokens, "output", ("reasoning", self.reasoning_tokens), *media)
        if self.web_searches:
            buckets["web_search"] = self.web_searches
        if self.images:
            buckets["image"] = self.images
        return buckets


def _divide(buckets: dict[Bucket, int], total: int, rest: Bucket, *parts: tuple[Bucket, int | None]) -> None:
    for bucket, count in parts:
        if count and total:
            buckets[bucket] = min(count, total)
            total -= buckets[bucket]
    if total:
        buckets[rest] = total


class SideUsage(msgspec.Struct, omit_defaults=True):
    """Tokens that are billed in addition to a call's totals, such as for compaction or an advisor model."""

    kind: str
    usage: Usage
    model: str | None = None
