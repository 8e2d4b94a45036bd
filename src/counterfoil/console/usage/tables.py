"""The breakdowns, each row with the address of its calls."""

from dataclasses import dataclass
from itertools import islice

from counterfoil.billing.usage import Overview
from counterfoil.console.formatting import link
from counterfoil.console.usage.selection import Selection
from counterfoil.wire.jsontext import JsonObject

_SHOWN = 10
_PARAMETERS = {"model": "model", "provider": "provider", "key": "api_key"}


@dataclass(frozen=True)
class Table:
    noun: str
    rows: list[JsonObject]  # the dearest
    count: int


def of(found: Overview, selection: Selection) -> list[Table]:
    tables = []
    for noun, parameter in _PARAMETERS.items():
        rows = [
            marked(totals.brief()) | {"name": name, "address": name and selection.rows(**{parameter: name})}
            for name, totals in islice(found.by[noun].items(), _SHOWN)
        ]
        tables.append(Table(noun, rows, len(found.by[noun])))
    runs = [run | {"address": link("/runs/view", id=run["name"])} for run in found.runs[:_SHOWN]]
    return [*tables, Table("run", runs, len(found.runs))]


def marked(figures: JsonObject) -> JsonObject:
    """A sum with an estimate in it is an estimate."""
    return figures | {"is_estimated": figures["cost_by_source"]["estimated"] > 0}
