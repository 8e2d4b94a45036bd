"""Most events of a stream differ from the one before only in their text. A run of them is read as one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from counterfoil.wire.jsontext import JsonObject, as_text

FindText = Callable[[JsonObject], tuple[JsonObject, str] | None]


@dataclass(slots=True)
class _Run:
    event: JsonObject  # the first, without its text
    holder: JsonObject
    name: str
    texts: list[str]

    def as_one(self) -> tuple[JsonObject, int]:
        self.holder[self.name] = "".join(self.texts)
        return self.event, len(self.texts)


def coalesce(events: Iterable[JsonObject], find_text: FindText) -> Iterator[tuple[JsonObject, int]]:
    """Each event, with how many it stands for."""
    run: _Run | None = None
    for event in events:
        holder, name = find_text(event) or ({}, "")
        if text := as_text(holder.get(name)):
            holder[name] = ""
            if run and event == run.event:
                run.texts.append(text)
                continue
        if run:
            yield run.as_one()
        run = _Run(event, holder, name, [text]) if text else None
        if not run:
            yield event, 1
    if run:
        yield run.as_one()
