"""The command that runs behind a private gateway: what it is given, and how signals reach it.

A gateway that lives as long as one command: `counterfoil record` and `counterfoil replay`.
"""

import asyncio
import gc
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import uvloop
from msgspec.structs import replace

from counterfoil.access.single_run import SingleRunAdmission
from counterfoil.config import Config, load_config
from counterfoil.config.runtime import RuntimeSettings
from counterfoil.config.web_search import search_keys
from counterfoil.core.errors import ConfigError
from counterfoil.gateway.client import ClientConnection, Receive, Send
from counterfoil.gateway.ports import Admission, Sink
from counterfoil.gateway.recorder import Recorder
from counterfoil.gateway.request_info import Scope, read_request_info
from counterfoil.gateway.services import Services
from counterfoil.records.captured import CapturedRun
from counterfoil.records.privacy import EXACT, LivePrivacyFilter, looks_like_real_key
from counterfoil.records.record import Record
from counterfoil.replay.matching import MatchNormalizer
from counterfoil.replay.sinks import RecordingSink, ReplaySink
from counterfoil.replay.upstream import OnlyLiveCalls, ReplayUpstream
from counterfoil.routing.router import Router
from counterfoil.server.listener import listen, listener_url, serve_during
from counterfoil.server.logs import start_logging
from counterfoil.server.pipeline import build_pipeline
from counterfoil.upstream.aiohttp_client import HttpUpstream
from counterfoil.upstream.auth import AuthenticatedUpstream
from counterfoil.web_search.backends import Backends
from counterfoil.web_search.loop import Interceptor

_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OPENROUTER_API_KEY", "CODEX_API_KEY")
_OURS_ALONE = (*_KEYS, "COUNTERFOIL_UPSTREAM_KEY", "COUNTERFOIL_ADMIN_KEY", "COUNTERFOIL_SECRET")
_WITHHELD = (*_OURS_ALONE, "ANTHROPIC_AUTH_TOKEN", "COUNTERFOIL_DATABASE_URL")
_FROM_A_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_A_TERMINAL, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def check_runnable(command: Sequence[str]) -> None:
    if not command:
        raise ConfigError("No command is given. Put it at the end, after `--`.")
    if shutil.which(command[0]) is None:
        raise ConfigError(f"{command[0]}: {'cannot be run' if Path(command[0]).is_file() else 'command not found'}")


def real_keys(env: Mapping[str, str], config: Config) -> list[str]:
    """Also those that this run has no use for."""
    found = [*(env.get(name, "").strip() for name in _OURS_ALONE), *_secrets_of(config, env)]
    with suppress(ConfigError):  # a replay needs no config, and so must not fail for one
        found += _secrets_of(load_config(None, None, env), env)
    return list(filter(looks_like_real_key, found))


def environment(env: Mapping[str, str], config: Config, keys: Sequence[str], url: str, key: str) -> dict[str, str]:
    """No variable keeps one of the real `keys`, whatever its name."""

    def holds_a_key(value: str) -> bool:
        return any(real in value for real in keys)

    given = {name: key if holds_a_key(value) else value for name, value in env.items() if name not in _WITHHELD}
    given |= dict.fromkeys(_KEYS, key)
    # An agent prefers a key to its login, and takes an empty one for none.
    by_login = {name for provider in config.providers if provider.auth == "client" for name in provider.protocols}
    if "messages" in by_login:
        given |= {
            "ANTHROPIC_API_KEY": "",
            "ANTHROPIC_CUSTOM_HEADERS": _with_key(given.get("ANTHROPIC_CUSTOM_HEADERS"), key),
        }
        if (token := env.get("ANTHROPIC_AUTH_TOKEN")) and not holds_a_key(token):
            given["ANTHROPIC_AUTH_TOKEN"] = token
    if "responses" in by_login:
        del given["CODEX_API_KEY"]
    given |= dict.fromkeys(
        ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENROUTER_BASE_URL", "OPENROUTER_API_BASE"), f"{url}/v1"
    )
    given |= dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), url)
    if any(name.lower() in ("http_proxy", "all_proxy") for name in env):
        exempt = ",".join(filter(None, (env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1")))
        given |= {"no_proxy": exempt, "NO_PROXY": exempt}
    return given


def pointed_at(command: Sequence[str], url: str) -> list[str]:
    """Codex takes its base URL from its settings alone."""
    if Path(command[0]).name != "codex":
        return list(command)
    return [command[0], "-c", 'model_provider="openai"', "-c", f'openai_base_url="{url}/v1"', *command[1:]]


async def run_to_its_end(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Gives its exit status as a shell would."""
    loop, process = asyncio.get_running_loop(), None

    def pass_on(number: signal.Signals) -> None:
        # A terminal signals its whole foreground group, so the command has had that one already.
        if process and not (number in _FROM_A_TERMINAL and _is_in_the_foreground()):
            process.send_signal(number)

    for number in _PASSED_ON:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the command inherits
            loop.add_signal_handler(number, pass_on, number)
    try:
        process = subprocess.Popen(command, env=env, close_fds=False)
    except OSError as error:
        raise ConfigError(f"{command[0]}: cannot be run: {error.strerror}") from None
    status = await asyncio.to_thread(process.wait)
    return 128 - status if status < 0 else status


def _secrets_of(config: Config, env: Mapping[str, str]) -> Iterator[str]:
    for provider in config.providers:
        yield from provider.secrets
    if (search := RuntimeSettings.of(config.pinned).web_search).enabled:
        yield search_keys(env)[search.provider] or ""


def _with_key(headers: str | None, key: str) -> str:
    return "\n".join(filter(None, (headers, f"x-counterfoil-key: {key}")))


def _is_in_the_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False  # there is no terminal


@dataclass(frozen=True)
class Replay:
    run: CapturedRun
    volatile: MatchNormalizer
    may_go_live: bool
    report: Callable[[str], None]


@dataclass(frozen=True)
class CommandSpec:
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


def run_with_gateway(plan: CommandSpec) -> Outcome:
    start_logging()
    check_runnable(plan.command)
    tape, outcome = RecordingSink(plan.out, is_masked=bool(plan.replay and plan.replay.run.is_masked)), None
    gc.freeze()
    gc.enable()
    try:
        with listen("127.0.0.1", 0) as listener:
            outcome = uvloop.run(_run(plan, listener, tape))
    finally:
        is_saved = tape.close(has_run=outcome is not None)
    outcome.is_saved, outcome.failure = is_saved, tape.failure
    return outcome


async def _run(plan: CommandSpec, listener: socket.socket, tape: RecordingSink) -> Outcome:
    config, replay, player = plan.config, plan.replay, None
    router, keys = Router(config), real_keys(plan.env, config)
    one_run = SingleRunAdmission(config, Path(plan.command[0]).name, plan.budget)
    privacy = LivePrivacyFilter(
        replace(EXACT, mask_sensitive_data=bool(replay and replay.run.is_masked)), [one_run.key, *keys]
    )
    http = HttpUpstream(config, plan.env)
    upstream = AuthenticatedUpstream(http, plan.env, privacy.add_fetched_key)
    admission: Admission = one_run
    sink: Sink = tape
    if replay:
        live = upstream if replay.may_go_live else None
        player = ReplayUpstream(replay.run, replay.volatile, privacy.current, config.providers, live, replay.report)
        admission, sink = OnlyLiveCalls(one_run, player) if live else Admission(), ReplaySink(tape, player)
    backends = Backends(lambda: config, plan.env)
    search = Interceptor(lambda: router.runtime_settings().web_search, backends, Recorder(privacy, tape))
    services = Services(router, admission, player or upstream, Recorder(privacy, sink), search)
    pipeline = build_pipeline(services, first=[player] if player else [])

    async def front(scope: Scope, receive: Receive, send: Send) -> None:
        # A sidecar's agent has OpenRouter's paths.
        scope["path"] = scope["path"].removeprefix("/api") if scope["path"].startswith("/api/v1/") else scope["path"]
        await pipeline.serve(ClientConnection(read_request_info(scope, ()), receive, send))

    url = listener_url(listener)
    command, env = pointed_at(plan.command, url), environment(plan.env, config, keys, url, one_run.key)
    try:
        exit_status = await serve_during(front, {listener: None}, lambda: run_to_its_end(command, env))
    finally:
        pipeline.close()
        await upstream.close()
        await http.close()
    return Outcome(exit_status, tape.records, *((player.misses, player.script.size) if player else (0, 0)))
