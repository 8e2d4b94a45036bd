"""Compares two runs turn by turn, and finds where they diverge."""

from itertools import zip_longest
from typing import NamedTuple

from counterfoil.core.text import common_prefix_length
from counterfoil.runs.timelines.runs import Run
from counterfoil.runs.timelines.steps import Step
from counterfoil.wire.transcript import Turn

_LEAD, _EXCERPT = 60, 160  # characters

Round = list[Step]  # a call to a model, and the tools' calls up to the next
Pair = tuple[Round, ...]  # one round from each run, empty if that run has ended


class Excerpt(NamedTuple):
    """A message's text around a difference: what both runs share, then what only this run has."""

    speaker: str
    shared: str
    own: str


class Comparison(NamedTuple):
    """The rounds of two runs, split at the first one that differs."""

    alike: list[Pair]
    rest: list[Pair]
    reason: str | None  # why the rest starts where it does: differs, ended or not_kept
    excerpts: tuple[Excerpt | None, ...]  # each run's text at the first difference
    next_starts: tuple[int, ...] | None


def compare(one: Run, other: Run) -> Comparison:
    """Compare two runs by their messages, ignoring models, times and tool call ids."""
    runs = one, other
    sides = [_rounds(run) for run in runs]
    pairs: list[Pair] = list(zip_longest(*sides, fillvalue=[]))
    # The last round of a page may continue on the next.
    cuts = [max(len(side) - 1, 1) for run, side in zip(runs, sides, strict=True) if run.next_start]
    next_starts = None
    if cuts:
        pairs = pairs[: min(cuts)]
        next_starts = tuple(_start_after(run, side[: len(pairs)]) for run, side in zip(runs, sides, strict=True))
    for index, pair in enumerate(pairs):
        if reason := _divergence(pair):
            return Comparison(pairs[:index], pairs[index:], reason, _excerpts(pair), next_starts)
    return Comparison(pairs, [], None, (), next_starts)


def _rounds(run: Run) -> list[Round]:
    rounds: list[Round] = []
    has_turn = False
    for step in run.steps:
        is_turn = step.row["log_type"] == "endpoint"
        if not rounds or (is_turn and has_turn):
            rounds.append([])
        has_turn |= is_turn
        rounds[-1].append(step)
    return rounds


def _start_after(run: Run, shown: list[Round]) -> int:
    return shown[-1][-1].so_far.calls if shown else run.totals.calls


def _messages(steps: Round) -> list[Turn]:
    return [Turn(turn.speaker, turn.text) for step in steps for turn in step.turns]


def _divergence(pair: Pair) -> str | None:
    if not all(pair):
        return "ended"
    if any(step.missing for steps in pair for step in steps):
        return "not_kept"
    return "differs" if _messages(pair[0]) != _messages(pair[1]) else None


def _excerpts(pair: Pair) -> tuple[Excerpt | None, ...]:
    for turns in zip_longest(*map(_messages, pair)):
        if turns[0] != turns[1]:
            at = common_prefix_length(*(turn.text if turn else "" for turn in turns))
            return tuple(turn and _excerpt(turn, at) for turn in turns)
    return ()


def _excerpt(turn: Turn, at: int) -> Excerpt:
    cut = "\N{HORIZONTAL ELLIPSIS}"
    shared = cut * (at > _LEAD) + turn.text[max(at - _LEAD, 0) : at]
    return Excerpt(turn.speaker, shared, turn.text[at : at + _EXCERPT] + cut * (len(turn.text) > at + _EXCERPT))
