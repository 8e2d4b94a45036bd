"""Anthropic's rules for what a message is billed for, besides its top-level counts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest

from counterfoil.wire.jsontext import JsonObject, as_count, as_text

# A refusal that comes before any output is billed only in some categories.
_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")

_ANSWER_ITERATIONS = ("message", "fallback_message")
SIDE_ITERATIONS = ("compaction", "advisor_message")  # billed, but not in the top-level counts
# These have no fee, or one that the usage counts.
_COVERED_TOOLS = ("web_search", "web_fetch", "advisor", "tool_search_tool_regex", "tool_search_tool_bm25")


def is_free_refusal(details: object, other_counts: Counter[str]) -> bool:
    """Return whether a refusal before any output is free. A new category is billed, and noted in `other_counts`."""
    if not isinstance(details, dict):
        return False
    category = details.get("category")
    if category not in _FREE_REFUSALS + _BILLED_REFUSALS:
        other_counts[f"refusal.{as_text(category)}"] += 1
    return category in _FREE_REFUSALS


def split_attempts(iterations: Sequence[JsonObject]) -> list[list[JsonObject]]:
    """Group the iterations of a fallback by model. The last group answered. Return [] if there was no fallback."""
    if not any(entry.get("type") == "fallback_message" for entry in iterations):
        return []
    entries = [entry for entry in iterations if entry.get("type") in _ANSWER_ITERATIONS]
    return [list(group) for _, group in groupby(entries, lambda entry: entry.get("model"))]


def declined_iterations(
    attempts: Sequence[list[JsonObject]], triggers: Sequence[object], other_counts: Counter[str]
) -> Iterator[tuple[JsonObject, bool]]:
    """Yield each iteration of these declined attempts, and whether it is free. `triggers` says why each declined."""
    for attempt, trigger in zip_longest(attempts, triggers[: len(attempts)]):
        has_output = any(entry.get("output_tokens") for entry in attempt)
        is_free = not has_output and is_free_refusal(trigger, other_counts)
        yield from ((entry, is_free) for entry in attempt)


def unknown_iterations(iterations: Sequence[JsonObject]) -> Counter[str]:
    """Count the tokens in iterations of a kind that is not known, and so may or may not be in the totals."""
    counts: Counter[str] = Counter()
    for entry in iterations:
        if (kind := as_text(entry.get("type"))) not in _ANSWER_ITERATIONS + SIDE_ITERATIONS:
            tokens = [as_count(count) or 0 for name, count in entry.items() if name.endswith("_tokens")]
            counts[f"usage.iterations.{kind}"] += sum(tokens)
    return counts


def tools_with_fees(uses: Counter[str]) -> Counter[str]:
    """Return the uses of server tools that have a fee which the usage does not show."""
    billed: Counter[str] = Counter()
    for name, count in uses.items():
        if name.endswith("code_execution"):
            # A container is billed by the hour, except together with the web tools.
            billed["code_execution"] = int(not (uses["web_search"] or uses["web_fetch"]))
        elif name not in _COVERED_TOOLS:
            billed[name] += count
    return billed
