"""A gateway that lives as long as one command: `counterfoil record` and `counterfoil replay`."""

import gc
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvloop
from msgspec.structs import replace

from counterfoil.access.one_run import OneRun
from counterfoil.config import Config
from counterfoil.gateway.admission import Admission, Unguarded
from counterfoil.gateway.client import Client, Receive, Send
from counterfoil.gateway.http_upstream import HttpUpstream
from counterfoil.gateway.pipeline import Extras, Pipeline
from counterfoil.gateway.ports import Sink
from counterfoil.gateway.routing import Router
from counterfoil.gateway.visit import Scope, read_visit
from counterfoil.records.gate import EXACT, LiveGate
from counterfoil.records.kept import KeptRun
from counterfoil.records.record import Record
from counterfoil.replay.live import OnlyLiveCalls
from counterfoil.replay.player import Player
from counterfoil.replay.sink import ReplaySink
from counterfoil.replay.tape import Tape
from counterfoil.replay.volatile import Volatile
from counterfoil.server.command import check_runnable, environment, pointed_at, real_keys, run_to_its_end
from counterfoil.server.listener import listen, serve_during, url_of
from counterfoil.server.output import start_logging
from counterfoil.tools.search.backends import Backends
from counterfoil.tools.search.interceptor import Interceptor


@dataclass(frozen=True)
class Replay:
    run: KeptRun
    volatile: Volatile
    may_go_live: bool
    report: Callable[[str], None]


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    env: Mapping[str, str]
    config: Config
    budget: int | None
    out: Path | None
    replay: Replay | None = None


@dataclass
class Outcome:
    exit_status: int
    records: list[Record]
    misses: int = 0
    recorded_calls: int = 0  # that a replay could have answered
    is_saved: bool = False
    failure: str | None = None


def run_privately(plan: Plan) -> Outcome:
    start_logging()
    check_runnable(plan.command)
    tape, outcome = Tape(plan.out, is_masked=bool(plan.replay and plan.replay.run.is_masked)), None
    gc.freeze()
    gc.enable()
    try:
        with listen("127.0.0.1", 0) as listener:
            outcome = uvloop.run(_run(plan, listener, tape))
    finally:
        is_saved = tape.close(has_run=outcome is not None)
    outcome.is_saved, outcome.failure = is_saved, tape.failure
    return outcome


async def _run(plan: Plan, listener: socket.socket, tape: Tape) -> Outcome:
    config, replay, player = plan.config, plan.replay, None
    router, keys = Router(config), real_keys(plan.env, config)
    one_run = OneRun(config, Path(plan.command[0]).name, plan.budget)
    gate = LiveGate(replace(EXACT, mask_sensitive_data=bool(replay and replay.run.is_masked)), [one_run.key, *keys])
    upstream = HttpUpstream(config, plan.env, gate.hide_fetched)
    admission: Admission = one_run
    sink: Sink = tape
    if replay:
        live = upstream if replay.may_go_live else None
        player = Player(replay.run, replay.volatile, gate.current, config.providers, live, replay.report)
        admission, sink = OnlyLiveCalls(one_run) if live else Unguarded(), ReplaySink(tape, player)
    extras = Extras(
        searches=Interceptor(lambda: router.tuning().web_search, Backends(lambda: config, plan.env), gate, tape),
        recorded_at=player.recorded_at if player else None,
    )
    pipeline = Pipeline(router, gate, admission, player or upstream, sink, extras)

    async def front(scope: Scope, receive: Receive, send: Send) -> None:
        # A sidecar's agent has OpenRouter's paths.
        scope["path"] = scope["path"].removeprefix("/api") if scope["path"].startswith("/api/v1/") else scope["path"]
        await pipeline.serve(Client(read_visit(scope, ()), receive, send))

    url = url_of(listener)
    command, env = pointed_at(plan.command, url), environment(plan.env, config, keys, url, one_run.key)
    try:
        exit_status = await serve_during(front, {listener: None}, lambda: run_to_its_end(command, env))
    finally:
        pipeline.close()
        await upstream.close()
    return Outcome(exit_status, tape.records, *((player.misses, player.script.size) if player else (0, 0)))
