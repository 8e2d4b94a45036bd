"""A stream in short. Each event mostly repeats the one before, so only its middle is written."""

import re

from counterfoil.texts import shared_start

# Whole, or the lengths of the start and the end that it shares with the one before, around the rest.
Frame = str | tuple[int, str, int]

_AFTER_AN_EVENT = re.compile(r"(?<=\n\n)|(?<=\n\r\n)")
_WORTH_FOLDING = 16  # characters


def folded(stream: str) -> list[Frame]:
    frames: list[Frame] = []
    previous = ""
    for event in filter(None, _AFTER_AN_EVENT.split(stream)):
        start = shared_start(previous, event)
        end = shared_start(previous[start:][::-1], event[start:][::-1])
        frames.append((start, event[start : len(event) - end], end) if start + end >= _WORTH_FOLDING else event)
        previous = event
    return frames


def unfolded(frames: list[Frame], limit: int) -> str:
    events, size = [""], 0
    for frame in frames:
        if not isinstance(frame, str):
            (start, middle, end), previous = frame, events[-1]
            frame = previous[:start] + middle + previous[len(previous) - end :]
        if (size := size + len(frame)) > limit:
            raise ValueError("the stream is too long")
        events.append(frame)
    return "".join(events)
