"""Reads the usage object that Chat, Responses, embeddings and images share.

The spellings here are recognised for every provider, since a proxy may hide who is behind it. A provider's profile can
add its own, which take precedence.
"""

from decimal import Decimal

from counterfoil.core import money
from counterfoil.core.usage import Usage
from counterfoil.profiles.providers import ProviderProfile
from counterfoil.wire.jsontext import JsonObject, as_count, as_object

_PICO_PER_XAI_TICK = 100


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
