"""Holds many slow streams open in one gateway with everything on, and measures its memory."""

import argparse
import asyncio
import resource
import sys
from collections import Counter
from contextlib import AsyncExitStack
from itertools import islice

from bench import traffic
from bench.errors import BenchError
from bench.full_gateway import WIDE_LIMITS, everything_on, new_key, rows_of
from bench.launch import choose_cores, launch
from bench.ledger import verdict
from bench.provider import providing
from bench.server import serve
from bench.traffic import ANSWERED, Lane

TARGET_STREAMS, TARGET_MB = 2000, 400
OPENED_A_SECOND = 100


async def run(count: int, chunks: int) -> None:
    async with AsyncExitStack() as stack:
        provider = await stack.enter_async_context(providing(chunk_seconds=1))
        server = await stack.enter_async_context(serve(await everything_on(stack, provider.port), choose_cores()[1]))
        # Only now, because the gateway must raise its own limit.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        key, idle_mb = await new_key(server.url, "streams", **WIDE_LIMITS), server.process.resident_mb()
        async with traffic.calling(server.url) as load:
            load.start(Lane("streams", key, islice(traffic.streams("", chunks), count), OPENED_A_SECOND))
            while provider.open_streams < count:
                if load.outcomes:
                    raise BenchError(f"one was {load.outcomes[0].result} with only {provider.open_streams:,} open")
                await asyncio.sleep(0.1)
            open_mb = server.process.resident_mb()
        rows, peak_mb = await rows_of(server.url, load.outcomes), server.process.peak_resident_mb()
    results = Counter(outcome.result for outcome in load.outcomes)
    print("| Open at once | Ended whole | With one row | Idle, MB | All open, MB | Peak, MB |\n" + "|---" * 6 + "|")
    print(f"| {count:,} | {results[ANSWERED]:,} | {rows[1]:,} | {idle_mb:.0f} | {open_mb:.0f} | {peak_mb:.0f} |")
    if rows[1] != count:
        raise BenchError(f"not every stream ended whole with one row: {dict(results)}")
    if count >= TARGET_STREAMS:
        print(f"\nTarget, a peak under {TARGET_MB} MB: {verdict(peak_mb < TARGET_MB)}.")
        sys.exit(peak_mb >= TARGET_MB)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/streams", description=__doc__)
    parser.add_argument("--streams", type=int, default=TARGET_STREAMS, help="open at once (default: 2000)")
    parser.add_argument("--chunks", type=int, default=100, help="of each, one a second (default: 100)")
    options = parser.parse_args()
    if min(options.streams, options.chunks) < 1:
        parser.error("--streams and --chunks must be 1 or more")
    launch(run(options.streams, options.chunks))
