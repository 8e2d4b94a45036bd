"""A stream in short. Each event mostly repeats the one before, so only its middle is written."""

import re
from typing import Annotated

from msgspec import Meta

from counterfoil.core.text import common_prefix_length

_Length = Annotated[int, Meta(ge=0)]
# Whole, or the lengths of the start and the end that it shares with the one before, around the rest.
Frame = str | tuple[_Length, str, _Length]

_AFTER_AN_EVENT = re.compile(r"(?<=\n\n)|(?<=\n\r\n)")
_WORTH_FOLDING = 16  # characters


def folded(stream: str) -> list[Frame]:
    frames: list[Frame] = []
    previous = ""
    for event in filter(None, _AFTER_AN_EVENT.split(stream)):
        start = common_prefix_length(previous, event)
        end = common_prefix_length(previous[start:][::-1], event[start:][::-1])
        frames.append((start, event[start : len(event) - end], end) if start + end >= _WORTH_FOLDING else event)
        previous = event
    return frames


def unfolded_size(frames: list[Frame]) -> int:
    """The most characters that they can come to."""
    return sum(len(frame) if isinstance(frame, str) else frame[0] + len(frame[1]) + frame[2] for frame in frames)


def unfolded(frames: list[Frame]) -> str:
    events = [""]
    for frame in frames:
        if not isinstance(frame, str):
            (start, middle, end), previous = frame, events[-1]
            frame = previous[:start] + middle + previous[len(previous) - end :]
        events.append(frame)
    return "".join(events)
