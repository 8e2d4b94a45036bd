"""Brings faults on three nodes under mixed load, and checks that they keep their promises."""

import argparse
import asyncio
import os
import sys
import time
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from bench import drill_verdicts as verdicts
from bench import traffic
from bench.cluster import Cluster, cluster_on
from bench.drill_faults import FAULTS
from bench.drill_verdicts import Finding, Spell
from bench.full_gateway import WIDE_LIMITS, ask, new_key, rows_of
from bench.launch import launch
from bench.traffic import ANSWERED, Call, Lane

CALM_SECONDS = 5  # before each fault
WORKSPACE_SECONDS = 40  # of calls that its cap buys
CHUNKS = 10
PER_MINUTE = 40
MEAN_USD = Decimal("0.000024")  # of a call in `capped_calls`
WORKSPACE, RATED = "workspace", "rated"
UNLIMITED = ("small calls", "agent turns", "streams", "SDK batches")


def capped_calls(payer: str) -> Iterator[Call]:
    return traffic.in_turn(traffic.small_calls(payer), traffic.streams(payer, CHUNKS))


async def steady_lanes(url: str, rate: float, workspace_usd: Decimal) -> list[Lane]:
    wide, plain = await new_key(url, "wide", **WIDE_LIMITS), await new_key(url, "plain")
    await ask(url, "/api/workspaces", {"name": "team", "budget_usd": str(workspace_usd)})
    await ask(url, "/api/members", {"name": "member", "workspace": "team"})
    in_team = [await new_key(url, f"team-{number}", member="member") for number in range(2)]
    rated = await new_key(url, RATED, rate_limit_rpm=PER_MINUTE)
    return [
        Lane("small calls", plain, traffic.small_calls(""), 2 * rate),
        Lane("agent turns", wide, traffic.agent_turns("", words_a_turn=1000), rate),
        Lane("streams", plain, traffic.streams("", CHUNKS), 2 * rate),
        Lane("SDK batches", plain, traffic.batches(), rate / 2),
        *(Lane(WORKSPACE, key, capped_calls(WORKSPACE), rate) for key in in_team),
        Lane(RATED, rated, traffic.small_calls(""), 3 * PER_MINUTE / 60),
    ]


async def drill(cluster: Cluster, rate: float) -> list[Finding]:
    url, spells = cluster.nodes[0].url, []
    # Each fault has a key of its own, which starts in the calm before it and has enough for 3 s more.
    key_usd = MEAN_USD * round(2 * rate * (CALM_SECONDS + 3))
    workspace_usd = MEAN_USD * round(2 * rate * WORKSPACE_SECONDS)
    keys = [await new_key(url, f"capped-{number}", budget_usd=str(key_usd)) for number in range(len(FAULTS))]
    async with traffic.calling(*(node.url for node in cluster.nodes)) as load:
        for lane in await steady_lanes(url, rate, workspace_usd):
            load.start(lane)
        for fault, key in zip(FAULTS, keys, strict=True):
            load.start(Lane(fault.name, key, capped_calls(fault.name), 2 * rate))
            await asyncio.sleep(CALM_SECONDS)
            print(f"{fault.name}...", file=sys.stderr)
            began = time.monotonic()
            await fault.happen(cluster)
            spells.append(Spell(fault, began, time.monotonic()))
        await asyncio.sleep(2 * CALM_SECONDS)
    outcomes, billed = load.outcomes, cluster.provider.billed
    afterwards = [each for each in outcomes if each.lane in UNLIMITED and each.sent > spells[-1].ended + CALM_SECONDS]
    print(f"{sum(each.result == ANSWERED for each in outcomes):,} of {len(outcomes):,} calls were answered.\n")
    return [
        *verdicts.of_faults(spells, outcomes),
        verdicts.of_recovery(afterwards, len(cluster.nodes)),
        verdicts.of_rows(await rows_of(url, outcomes)),
        *(verdicts.of_cap(fault.name, key_usd, billed[fault.name], began, outcomes) for fault, began, _ in spells),
        verdicts.of_cap(WORKSPACE, workspace_usd, billed[WORKSPACE], spells[0].began, outcomes),
        verdicts.of_rate(PER_MINUTE, spells, [each for each in outcomes if each.lane == RATED]),
        await verdicts.of_claims(cluster),
        verdicts.of_ledger(cluster),
    ]


async def run(rate: float, *, shows_output: bool) -> None:
    async with cluster_on(Path(os.environ.get("SMALL_DISK", ""))) as cluster:
        findings = await drill(cluster, rate)
    print("| Check | Measured | Verdict |\n|---|---|---|")
    for what, measured, is_good in findings:
        print(f"| {what} | {measured} | {'ok' if is_good else 'FAILED'} |")
    for number, node in enumerate(cluster.nodes if shows_output else [], 1):
        print(f"\nNode {number}:\n{node.output}", file=sys.stderr)
    sys.exit(not all(finding.is_good for finding in findings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/drill", description=__doc__)
    parser.add_argument(
        "--rate", type=float, default=3, help="agent turns a second; all else scales with it (default: 3)"
    )
    parser.add_argument("--output", action="store_true", help="also print the end of what each node logged")
    options = parser.parse_args()
    if options.rate < 1:
        parser.error("--rate must be 1 or more")
    launch(run(options.rate, shows_output=options.output))
