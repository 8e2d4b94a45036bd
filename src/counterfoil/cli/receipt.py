"""What a recorded run used and cost, for the end of `record`."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from counterfoil import money
from counterfoil.cli.terminal import Table, counted, printable

if TYPE_CHECKING:
    from counterfoil.records.record import Record

_FIGURES = ("CALLS", "IN", "CACHED", "OUT", "COST")


def print_receipt(records: Sequence["Record"], budget: int | None) -> None:
    by_model: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.model and record.attempts:
            by_model[record.model].append(record)
    rows = [(model, *_figures(calls)) for model, calls in sorted(by_model.items())]
    if len(rows) > 1:
        rows.append(("Total", *_figures([call for calls in by_model.values() for call in calls])))
    with redirect_stdout(sys.stderr):
        Table("MODEL", *_FIGURES, numeric=_FIGURES).print(rows)
        if budget is not None:
            spent = sum(record.cost.worth or 0 for record in records)
            print(f"Budget: ${money.digits(spent)} of ${money.digits(budget)} used.")
        if refused := [record for record in records if record.metadata.get("rejected")]:
            print(printable(f"{counted(len(refused), 'call')} refused. The last: {refused[-1].error_message}"))


def _figures(calls: Sequence["Record"]) -> tuple[str, ...]:
    usages = [call.usage for call in calls if call.usage]
    sent, cached, received = (
        sum(getattr(usage, name) or 0 for usage in usages)
        for name in ("prompt_tokens", "cache_read_tokens", "completion_tokens")
    )
    return f"{len(calls):,}", f"{sent:,}", f"{cached / (sent or 1):.0%}", f"{received:,}", _cost(calls)


def _cost(calls: Sequence["Record"]) -> str:
    billed = [call.cost for call in calls if not call.metadata.get("notional")]
    notional = [call.cost.notional for call in calls if call.metadata.get("notional")]
    parts = []
    if known := [cost.amount for cost in billed if cost.amount is not None]:
        parts.append("~" * any(cost.source == "estimated" for cost in billed) + f"${money.digits(sum(known))}")
    if worth := [amount for amount in notional if amount is not None]:
        parts.append(f"${money.digits(sum(worth))} notional")
    if unknown := len(calls) - len(known) - len(worth):
        parts.append(f"{unknown:,} unknown" if parts else "unknown")
    return " + ".join(parts)
