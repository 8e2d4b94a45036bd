"""What a translation left out or changed. Notes are kept with bodies off, so they hold names and never content."""

import re
from collections.abc import Set

from counterfoil.wire.jsontext import JsonObject

MAX_NOTES = 40

_NAME = re.compile(r"[a-z][a-z0-9_.]{0,47}")


class Notes(list[str]):
    def add(self, note: str) -> None:
        if len(self) < MAX_NOTES and note not in self:
            self.append(note if len(self) < MAX_NOTES - 1 else "and more")

    def left_out(self, what: str) -> None:
        self.add(f"left out: {what}")

    def changed(self, what: str) -> None:
        self.add(f"changed: {what}")

    def others(self, fields: JsonObject, known: Set[str], place: str) -> None:
        """Notes each field that holds something and is not known."""
        for name, value in fields.items():
            if value and name not in known:
                self.left_out(f"{place}.{label(name)}")


def label(name: object) -> str:
    """The name of a field or a type, if it looks like one. Anything else may be a user's text."""
    return name if isinstance(name, str) and _NAME.fullmatch(name) else "?"
