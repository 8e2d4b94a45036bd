"""Whether the nodes kept their promises. Money is judged by the provider's bill, and not by the gateway's books."""

import asyncio
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from typing import NamedTuple

from bench.cluster import Cluster
from bench.drill_faults import Fault
from bench.traffic import ANSWERED, Outcome
from counterfoil.store.access.nodes import read_allocations
from counterfoil.store.database import open_database

ALONE_SECONDS = 6  # for which a node may still keep a rate limit by itself, once the database is back
RELEASE_SECONDS = 30


class Finding(NamedTuple):
    what: str
    measured: str
    is_good: bool


class Spell(NamedTuple):
    fault: Fault
    began: float
    ended: float

    def covers(self, outcome: Outcome, longer: float = 0) -> bool:
        return outcome.ended >= self.began and outcome.sent <= self.ended + longer


def of_faults(spells: Sequence[Spell], outcomes: Sequence[Outcome]) -> Iterator[Finding]:
    for spell in spells:
        results = Counter(outcome.result for outcome in outcomes if spell.covers(outcome))
        took_effect = spell.fault.signs <= set(results)
        yield Finding(f"{spell.fault.name}, {spell.ended - spell.began:.0f} s", _listed(results), took_effect)


def of_recovery(outcomes: Sequence[Outcome], nodes: int) -> Finding:
    """`outcomes` are of calls that no limit stops, after the last fault."""
    results, answering = Counter(outcome.result for outcome in outcomes), {outcome.url for outcome in outcomes}
    is_good = set(results) == {ANSWERED} and len(answering) == nodes
    return Finding("Afterwards, all is answered", f"{_listed(results)}, by {len(answering)} nodes", is_good)


def of_rows(rows: Counter[int]) -> Finding:
    measured = f"{rows[1]:,} of {rows.total():,}; {rows[0]:,} lost"
    return Finding("Answered calls and SDK records with one row", measured, 0 < rows[1] == rows.total())


def of_cap(name: str, cap: Decimal, billed: Decimal, since: float, outcomes: Sequence[Outcome]) -> Finding:
    """A cap has shown nothing unless it ran out after `since`, when its fault began."""
    refusals = [each.ended - since for each in outcomes if (each.lane, each.result) == (name, "budget_exceeded")]
    ran_out = f"ran out after {min(refusals):.0f} s" if refusals else "never ran out"
    measured = f"{ran_out}, billed {billed / cap:.1%}, overspent ${max(billed - cap, 0)}"
    return Finding(f"Cap of ${cap}: {name}", measured, 0 < billed <= cap and min(refusals, default=0) > 0)


def of_rate(per_minute: int, spells: Sequence[Spell], outcomes: Sequence[Outcome]) -> Finding:
    """`outcomes` are of the key with the limit. While the database is down, each node keeps it alone."""
    outages = [spell for spell in spells if spell.fault.stops_database]
    answered = [outcome for outcome in outcomes if outcome.result == ANSWERED]
    shared = [outcome for outcome in answered if not any(spell.covers(outcome, ALONE_SECONDS) for spell in outages)]
    most, refused = _most_in_a_minute(shared), sum(outcome.result == "rate_limit_exceeded" for outcome in outcomes)
    measured = f"at most {most} ({_most_in_a_minute(answered)} with the outage), {refused} refused"
    return Finding(f"Limit of {per_minute} calls a minute", measured, 0 < most <= per_minute and refused > 0)


async def of_claims(cluster: Cluster) -> Finding:
    """The nodes still run, and give up their claims as they go idle."""
    deadline = time.monotonic() + RELEASE_SECONDS
    with closing(open_database(cluster.nodes[0].data, cluster.database_url, create=False)) as database:
        while True:
            with database.read() as connection:
                left = len(read_allocations(connection))
            if not left or time.monotonic() > deadline:
                return Finding("Claims left", str(left), not left)
            await asyncio.sleep(1)


def of_ledger(cluster: Cluster) -> Finding:
    node = cluster.nodes[0]
    command, env = [node.recipe.command[0], "verify"], node.recipe.env | {"COUNTERFOIL_DATA_DIR": str(node.data)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    return Finding("`counterfoil verify`", (done.stdout + done.stderr).partition("\n")[0], done.returncode == 0)


def _most_in_a_minute(calls: Sequence[Outcome]) -> int:
    counts = (sum(first.sent <= call.sent and call.ended < first.sent + 60 for call in calls) for first in calls)
    return max(counts, default=0)


def _listed(results: Counter[str]) -> str:
    return ", ".join(f"{count:,} {result}" for result, count in results.most_common())
