"""A period's usage from every side at once, within what the reader may see."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from counterfoil import money
from counterfoil.services.desk import Desk
from counterfoil.services.keys import KeyService
from counterfoil.services.members import MemberService
from counterfoil.services.scope import visible_rows
from counterfoil.services.usage_totals import Totals
from counterfoil.services.workspaces import WorkspaceService
from counterfoil.store.filters import LogFilter
from counterfoil.store.run_costs import RunCost, run_costs
from counterfoil.store.usage_report import Part, parts
from counterfoil.wire.jsontext import JsonObject

CALLS_READ_FOR_RUNS = 5000

Groups = dict[Any, Totals]  # the dearest first


@dataclass(frozen=True)
class Overview:
    total: Totals
    errors: int  # calls with a status of 400 or more
    by_time: Groups  # by the start of the hour or day
    by_time_and_model: dict[int, Groups]
    by: dict[str, Groups]  # model, provider, key and member
    runs: list[JsonObject]


def overview(desk: Desk, wanted: LogFilter, step: str) -> Overview:
    """`step` is "hour" or "day". A time that is made of whole steps is read from totals alone."""
    wanted = visible_rows(desk.caller, wanted)
    with desk.database.read() as connection:
        timed = list(parts(connection, wanted, [step, "model", "provider"]))
        of_callers = list(parts(connection, wanted, ["key", "member"])) if timed else []
        errors = sum(part.sums["calls"] for part in parts(connection, replace(wanted, lowest_status=400), []))
        runs = run_costs(connection, wanted, CALLS_READ_FOR_RUNS) if timed else []
    by_time = _grouped(timed, 0)
    return Overview(
        Totals(timed),
        errors,
        by_time,
        {start: _grouped(totals.parts, 1) for start, totals in by_time.items()},
        {
            "model": _grouped(timed, 1),
            "provider": _grouped(timed, 2),
            "key": _grouped(of_callers, 0),
            "member": _grouped(of_callers, 1),
        },
        [_run_view(run) for run in sorted(runs, key=lambda run: (run.cost, run.calls), reverse=True)],
    )


def has_had_calls(desk: Desk) -> bool:
    with desk.database.read() as connection:
        return any(parts(connection, visible_rows(desk.caller, LogFilter({"log_type": "endpoint"})), []))


def budgets(desk: Desk) -> list[JsonObject]:
    """The fullest first."""
    capped = [
        line | {"kind": service.kind}
        for service in (WorkspaceService(desk), MemberService(desk), KeyService(desk))
        for line in service.spend()
        if line["budget_usd"] is not None
    ]
    return sorted(capped, key=lambda line: line["remaining_usd"] / (line["budget_usd"] or 1))


def _grouped(found: Iterable[Part], place: int) -> Groups:
    groups: defaultdict[object, Totals] = defaultdict(Totals)
    for part in found:
        groups[part.group[place]].parts.append(part)
    return dict(sorted(groups.items(), key=lambda pair: pair[1].weight, reverse=True))


def _run_view(run: RunCost) -> JsonObject:
    return {
        "name": run.run_id,
        "requests": run.calls,
        "unpriced_requests": run.unpriced_calls,
        "input_tokens": run.input_tokens,
        "output_tokens": run.output_tokens,
        "cost": None if run.unpriced_calls and not run.cost else money.to_usd(run.cost),
        "is_estimated": run.estimated_calls > 0,
    }
