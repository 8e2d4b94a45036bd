"""Reads the usage object that Chat, Responses, embeddings and images share, and finds counts that are not known.

The spellings here are recognised for every provider, since a proxy may hide who is behind it. A provider's profile can
add its own, which take precedence.
"""

import math
import re
from decimal import Decimal
from functools import lru_cache
from types import MappingProxyType

from counterfoil.core import money
from counterfoil.core.usage import Usage
from counterfoil.profiles.providers import ProviderProfile
from counterfoil.wire.jsontext import MAX_COUNT, JsonObject, as_count, as_object

_PICO_PER_XAI_TICK = 100
_MAX_DEPTH = 4

# The paths of each count, in order of preference. `in.` and `out.` stand for any of the objects in `_DETAILS`.
_SPELLINGS = {
    "prompt_tokens": ("prompt_tokens", "input_tokens"),
    "completion_tokens": ("completion_tokens", "output_tokens"),
    "cache_read_tokens": (
        *("in.cached_tokens", "in.cache_read_input_tokens", "in.cache_read_tokens"),
        *("cached_tokens", "prompt_cache_hit_tokens", "num_cached_tokens", "cache_read_input_tokens"),
    ),
    "cache_audio_read_tokens": ("in.cached_tokens_details.audio_tokens",),
    "cache_image_read_tokens": ("in.cached_tokens_details.image_tokens",),
    "cache_write_tokens": (
        *("in.cache_write_tokens", "in.cache_creation_input_tokens", "in.cache_creation_tokens"),
        *("cache_write_tokens", "cache_creation_input_tokens"),
    ),
    "cache_write_1h_tokens": tuple(
        f"{parent}.ephemeral_1h_input_tokens"
        for parent in ("cache_creation", "in.cache_creation", "in.cache_creation_token_details")
    ),
    "cache_write_12h_tokens": ("in.cache_write_tokens_details.ttl_12h_tokens",),
    "audio_input_tokens": ("in.audio_tokens", "audio_prompt_tokens"),
    "audio_input_seconds": ("prompt_audio_seconds",),
    "image_input_tokens": ("in.image_tokens",),
    "video_input_tokens": ("in.video_tokens",),
    "reasoning_tokens": ("out.reasoning_tokens", "out.thinking_tokens", "reasoning_tokens"),
    "audio_output_tokens": ("out.audio_tokens",),
    "image_output_tokens": ("out.image_tokens",),
    "video_output_tokens": ("out.video_tokens",),
    "citation_tokens": ("citation_tokens",),
    "web_searches": (
        *("server_tool_use.web_search_requests", "server_tool_use_details.web_search_requests"),
        *("server_side_tool_usage_details.web_search_calls", "in.web_search_requests", "num_search_queries"),
    ),
    "file_searches": ("server_side_tool_usage_details.file_search_calls",),
}
_DETAILS = {
    "in": ("prompt_tokens_details", "input_tokens_details", "input_token_details"),
    "out": ("completion_tokens_details", "output_tokens_details", "output_token_details"),
}
# For each path in full, its rank and its field of `Usage`.
_FIELDS = MappingProxyType(
    {
        parent + path.removeprefix(start): (rank, field)
        for field, paths in _SPELLINGS.items()
        for rank, path in enumerate(paths)
        for start in [path.partition(".")[0]]
        for parent in _DETAILS.get(start, (start,))
    }
)
# Numbers that never add to a bill.
_HARMLESS = re.compile(
    r"""(^|[._])(cost|time|timings?|ms|latency|ttft|tps|per_sec|per_second|rate)($|[._])  # money and speed
    | ^(total|load|prompt_eval|eval)_duration$
    # Totals, and copies of other counts.
    | ^(request_count|num_server_side_tools_used|prompt_cache_miss_tokens)$ | ^context_details\.
    # Parts of a count that cost the same as the rest of it.
    | (^|\.)(text|accepted_prediction|rejected_prediction|tool_output|ttl_30m|ephemeral_5m_input)_tokens$
    | ^draft_tokens
    # Tools that have no fee, or whose uses are counted in the response's content.
    | \.(web_fetch_requests|tool_search_requests|code_execution_requests|mcp_calls|code_interpreter_calls)$
    """,
    re.VERBOSE,
)


def read_usage(reported: JsonObject, profile: ProviderProfile) -> Usage | None:
    """Return the counts in a usage object, or None if it has no input, output or total count."""
    usage, total = read_counts(reported, profile), as_count(reported.get("total_tokens"))
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    if prompt is None and completion is None and total is None:
        return None
    # Tokens that only the total shows: Voyage's input, Mistral's audio, a proxy's cache, Gemini's thinking.
    uncounted = (total or 0) - (prompt or 0) - (completion or 0)
    if uncounted > 0:
        cached = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)
        if prompt is None or completion is None or uncounted in (usage.audio_input_tokens, cached):
            usage.prompt_tokens = (prompt or 0) + uncounted
        else:
            usage.completion_tokens = completion + uncounted
    return usage


def read_counts(reported: JsonObject, profile: ProviderProfile) -> Usage:
    """Return the counts in a usage object as they stand. Several spellings of one count are copies, never parts."""
    numbers, usage = _flatten(reported), Usage()
    for _, field, number in sorted([(*_FIELDS[path], number) for path, number in numbers.items() if path in _FIELDS]):
        # A proxy may fill in a zero beside the real count.
        if not getattr(usage, field) and (count := as_count(number)) is not None:
            setattr(usage, field, count)
    for field, path in profile.usage_fields.items():
        if (count := as_count(numbers.get(path))) is not None:
            setattr(usage, field, count)
    return usage


def unknown_counts(reported: JsonObject, profile: ProviderProfile) -> dict[str, int]:
    """Return the counts above zero that are neither known nor harmless, under names such as `usage.gpu_seconds`."""
    own_paths = ("total_tokens", profile.cost_field, *profile.usage_fields.values())
    return {
        f"usage.{path}": math.ceil(min(number, MAX_COUNT))
        for path, number in _flatten(reported).items()
        if number > 0 and path not in _FIELDS and path not in own_paths and not _is_harmless(path[-200:])
    }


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


@lru_cache(256)
def _is_harmless(path: str) -> bool:
    return _HARMLESS.search(path) is not None


def _flatten(reported: JsonObject, prefix: str = "", depth: int = _MAX_DEPTH) -> dict[str, int | float]:
    """Return the numbers in an object and in the objects inside it, by dotted path. Lists are left out."""
    numbers: dict[str, int | float] = {}
    for name, value in reported.items():
        if type(value) is int or type(value) is float:
            numbers[prefix + name] = value
        elif type(value) is dict and depth:
            numbers |= _flatten(value, f"{prefix}{name}.", depth - 1)
    return numbers
