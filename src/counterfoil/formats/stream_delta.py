"""Delta encoding of event streams. Each event mostly repeats the one before, so only the part that differs is kept."""

import re
from typing import Annotated

from msgspec import Meta

from counterfoil.core.text import common_prefix_length

_Length = Annotated[int, Meta(ge=0)]
# A whole event, or its middle between the lengths of the prefix and the suffix that it shares with the previous one.
Frame = str | tuple[_Length, str, _Length]

_AFTER_AN_EVENT = re.compile(r"(?<=\n\n)|(?<=\n\r\n)")
_MIN_SHARED = 16  # characters


def encode_stream(stream: str) -> list[Frame]:
    frames: list[Frame] = []
    previous = ""
    for event in filter(None, _AFTER_AN_EVENT.split(stream)):
        start = common_prefix_length(previous, event)
        end = common_prefix_length(previous[start:][::-1], event[start:][::-1])
        frames.append((start, event[start : len(event) - end], end) if start + end >= _MIN_SHARED else event)
        previous = event
    return frames


def decoded_size(frames: list[Frame]) -> int:
    """Return an upper bound on the characters that the frames decode to."""
    return sum(len(frame) if isinstance(frame, str) else frame[0] + len(frame[1]) + frame[2] for frame in frames)


def decode_stream(frames: list[Frame]) -> str:
    events = [""]
    for frame in frames:
        if not isinstance(frame, str):
            (start, middle, end), previous = frame, events[-1]
            frame = previous[:start] + middle + previous[len(previous) - end :]
        events.append(frame)
    return "".join(events)
