"""Describes the fields of edit forms. Each also posts its original value, so only what the user edited is changed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

Kind = Literal[
    "text", "long", "password", "decimal", "whole", "fraction", "lines", "allowed", "time", "switch", "choice"
]

_ALLOWS_NOTHING = "-"


@dataclass(frozen=True)
class Field:
    """One input of an edit form, which templates/editing.html renders."""

    name: str
    label: str
    kind: Kind = "text"
    hint: str = ""
    blank: str = ""  # what an empty value means
    options: tuple[tuple[str, str], ...] = ()

    def format(self, value: Any) -> str:
        """Return the text that the input shows for a value."""
        if value is None or value is False:
            return ""
        match self.kind:
            case "switch":
                return "true"
            case "decimal" | "fraction":
                return f"{Decimal(repr(value)).normalize():f}"
            case "lines":
                return "\n".join(value)
            case "allowed":
                return "\n".join(value) or _ALLOWS_NOTHING
            case "time":
                return f"{datetime.fromisoformat(value):%Y-%m-%dT%H:%M:%S}"
        return str(value)

    def parse(self, typed: str) -> object:
        """Return the value of the typed text. Invalid text is returned as it is, for the service to refuse."""
        text = typed.strip()
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        try:
            match self.kind:
                case "password":
                    return typed
                case "text" | "long":
                    return text
                case "switch":
                    return bool(text)
                case "lines":
                    return lines
                case _ if not text:
                    return None
                case "allowed":
                    return [] if text == _ALLOWS_NOTHING else lines
                case "whole":
                    return int(text)
                case "fraction":
                    return float(text)
                case "time":
                    return datetime.fromisoformat(text).replace(tzinfo=UTC)
                case _:
                    return text
        except ValueError:
            return text


def choice(name: str, label: str, values: Iterable[str], hint: str = "", blank: str = "") -> Field:
    """Return a drop-down field. `blank` labels an extra empty option."""
    options = [("", blank)] * bool(blank) + [(value, value) for value in values]
    return Field(name, label, "choice", hint, options=tuple(options))


def changed_values(form: Mapping[str, str], *groups: Iterable[Field]) -> dict[str, object]:
    """Return the fields that the user edited. A page may be hours old, and must not undo others' changes."""
    fields = (field for group in groups for field in group if f"was.{field.name}" in form)
    return {
        field.name: value
        for field in fields
        if (value := field.parse(form.get(field.name, ""))) != field.parse(form[f"was.{field.name}"])
    }
