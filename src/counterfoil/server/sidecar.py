"""`counterfoil sidecar`: its parts and its routes."""

import gc
import logging
import socket
from collections.abc import Mapping
from dataclasses import replace

import uvloop

from counterfoil import __version__, money
from counterfoil.config import Config, LoggingSettings, Timeouts
from counterfoil.errors import ConfigError, HttpError
from counterfoil.formats.sidecar_files import SidecarFiles
from counterfoil.gateway.client import JSON, Client, Receive, Send
from counterfoil.gateway.http_upstream import HttpUpstream
from counterfoil.gateway.pipeline import Pipeline
from counterfoil.gateway.routing import Router
from counterfoil.gateway.visit import Scope, read_visit
from counterfoil.records.gate import LiveGate
from counterfoil.records.record import Record
from counterfoil.server.listener import listen, refuse_loops, serve_during, url_of
from counterfoil.server.output import start_logging
from counterfoil.server.stopping import Stopping
from counterfoil.sidecar.answers import refusal
from counterfoil.sidecar.proxy import Proxy
from counterfoil.sidecar.settings import Settings
from counterfoil.sidecar.tally import Tally
from counterfoil.sidecar.turnstile import Turnstile
from counterfoil.wire import jsontext

logger = logging.getLogger(__name__)

_TIMEOUTS = Timeouts(silence_seconds=300)


class _NoSink:
    """The proxy writes a call's lines itself, once it knows what the agent gets."""

    def check_room(self) -> None:
        pass

    def begin(self, record: Record, room: int) -> None:
        pass

    def end(self, record: Record) -> None:
        pass


def serve_sidecar(settings: Settings, host: str, port: int, env: Mapping[str, str]) -> None:
    start_logging()
    for warning in settings.warnings:
        logger.warning(warning)
    config = replace(Config.of(settings.provider), timeouts=_TIMEOUTS)
    with listen(host, port) as listener:
        refuse_loops(config, listener)
        try:
            files = SidecarFiles(settings.folder, settings.max_payload_bytes) if settings.folder else None
            tally = Tally(settings.run_id, settings.cap, files)
            tally.save()
            gc.freeze()
            gc.enable()
            uvloop.run(_run(settings, config, listener, tally, files, env))
            tally.save()
        except OSError as error:
            raise ConfigError(f"PROXY_DATA_DIR: {error.filename or settings.folder}: {error.strerror}") from None


async def _run(
    settings: Settings,
    config: Config,
    listener: socket.socket,
    tally: Tally,
    files: SidecarFiles | None,
    env: Mapping[str, str],
) -> None:
    gate, upstream = LiveGate(LoggingSettings(), ()), HttpUpstream(config, env)
    turnstile = Turnstile(tally, settings.is_cap_chosen)
    pipeline = Pipeline(Router(config), gate, turnstile, upstream, _NoSink())
    proxy = Proxy(settings, gate.current, pipeline, turnstile, tally, files)

    async def front(scope: Scope, receive: Receive, send: Send) -> None:
        client = Client(read_visit(scope, ()), receive, send)
        match scope["method"], scope["path"]:
            case "POST", "/api/v1/chat/completions" | "/api/v1/embeddings":
                await client.reply(*await proxy.infer(client))
            case "GET", "/api/v1/usage":
                await client.reply(200, [JSON], jsontext.dumps(tally.snapshot()))
            case "GET", "/healthz":
                await client.reply(200, [(b"content-type", b"text/plain")], b"ok")
            case _:
                message = "Only POST /api/v1/chat/completions and /api/v1/embeddings are relayed."
                await client.reply(*refusal(HttpError(403, "unknown_route", message)))

    greeting = (
        f"Counterfoil {__version__} sidecar is listening on {url_of(listener)}\n"
        f"  Base URL   {url_of(listener)}/api/v1\n"
        f"  Provider   {settings.provider.base_url}\n"
        f"  Spent      ${money.digits(tally.spent)} of ${money.digits(tally.cap)}\n"
        f"  Files      {settings.folder or 'none'}"
    )
    stopping = Stopping()
    try:
        await serve_during(front, {listener: None}, lambda: stopping.greet_and_wait(greeting), stopping)
    finally:
        await upstream.close()
