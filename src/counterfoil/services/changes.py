"""What a change did, field by field, for its audit row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from counterfoil import money
from counterfoil.clock import iso
from counterfoil.records.masking import HIDDEN
from counterfoil.store.directory import Directory, Holder
from counterfoil.wire.jsontext import JsonObject


@dataclass(frozen=True)
class Withheld:
    """A value that is compared and not shown."""

    value: object = field(repr=False)
    shown: str = field(default=HIDDEN, compare=False)


def differences(before: Mapping[str, object], after: Mapping[str, object], prefix: str = "") -> list[JsonObject]:
    pairs = {name: (before.get(name), after.get(name)) for name in {**before, **after}}
    return [
        {"field": prefix + name, "from": _shown(old), "to": _shown(new)}
        for name, (old, new) in pairs.items()
        if old != new
    ]


def directory_changes(before: Directory, after: Directory) -> Iterator[JsonObject]:
    for group in ("workspaces", "members", "keys"):
        old, new = getattr(before, group), getattr(after, group)
        for holder_id, holder in {**old, **new}.items():
            prefix = f"{group}.{holder.name}."
            if holder_id not in new:
                yield from differences({"is_revoked": False}, {"is_revoked": True}, prefix)
            elif holder != old.get(holder_id):
                yield from differences(_fields(old.get(holder_id), before), _fields(holder, after), prefix)


def _fields(holder: Holder | None, directory: Directory) -> dict[str, object]:
    stored = vars(holder) if holder else {}
    return dict(
        _as_in_the_api(*item, directory) for item in stored.items() if item[0] not in ("id", "created_us", "key_hint")
    )


def _as_in_the_api(column: str, value: Any, directory: Directory) -> tuple[str, object]:
    name, _, ending = column.rpartition("_")
    match ending:
        case "hash":
            return name, value and Withheld(value)
        case "us":
            return f"{name}_at", iso(value or None)
        case "budget":
            return f"{column}_usd", money.to_usd(value)
        case "id":
            return name, (directory.members if name == "member" else directory.workspaces)[value].name
    return column, value


def _shown(value: object) -> object:
    return value.shown if isinstance(value, Withheld) else value
