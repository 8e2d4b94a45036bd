"""Sets up the demo's installation, serves it, and removes it afterwards."""

import asyncio
import socket
import tempfile
import webbrowser
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiohttp import web
from msgspec.structs import replace

from counterfoil.access.context import ServiceContext
from counterfoil.access.secrets import ADMIN_KEY
from counterfoil.config import load_config
from counterfoil.gateway.ports import Sink
from counterfoil.records.record import Record
from counterfoil.server.demo.provider import Provider
from counterfoil.server.demo.traffic import AGE_HEADER, Traffic
from counterfoil.server.listener import listen, listener_url
from counterfoil.server.options import Options
from counterfoil.server.serve import serve

_CONFIG = """
[providers.sample-main]
base_url = "{url}/flaky/v1"
protocols = ["chat"]

[providers.sample-spare]
base_url = "{url}/v1"
protocols = ["chat"]

[models.sample-small]
providers = ["sample-main", "sample-spare"]
input_cost_per_1m = 0.8
cached_read_cost_per_1m = 0.08
output_cost_per_1m = 4
quality_tier = "economy"
auto_eligible = true

[models.sample-large]
providers = ["sample-spare"]
input_cost_per_1m = 5
cached_read_cost_per_1m = 0.5
output_cost_per_1m = 25
quality_tier = "premium"
auto_eligible = true

[models.sample-judge]
providers = ["sample-spare"]
input_cost_per_1m = 0.1
output_cost_per_1m = 0.4

[models.sample-unpriced]
providers = ["sample-main"]

[mcp_servers.sample-docs]
url = "{url}/mcp"

[web_search]
enabled = true
url = "{url}"

[smart_routing]
enabled = true
judge = {{ enabled = true, model = "sample-judge", shadow = false, deadline_s = 2 }}

[logging]
log_input_output = true
verbose_routing_logs = true

[resilience]
max_retries = 0
breaker_failures = 0
"""


def run_demo(port: int, env: Mapping[str, str], *, opens_browser: bool) -> None:
    """Serve the demo. Only the admin key is read from `env`, so no real provider or trace backend is reached."""
    with tempfile.TemporaryDirectory(prefix="counterfoil-demo-") as name, listen("127.0.0.1", 0) as listener:
        file = Path(name, "counterfoil.toml")
        file.write_text(_CONFIG.format(url=listener_url(listener)))
        own_env, demo = {ADMIN_KEY: env.get(ADMIN_KEY, "")}, _Demo(listener, opens_browser)
        serve(Options(load_config(file, None, {}), Path(name, "data"), None, "127.0.0.1", port, own_env, demo=demo))


@dataclass(frozen=True)
class _Demo:
    listener: socket.socket
    opens_browser: bool

    def sink(self, sink: Sink) -> Sink:
        return _BackdatingSink(sink)

    async def run(self, context: ServiceContext, url: str, link: str) -> None:
        runner = web.ServerRunner(web.Server(Provider().answer, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, self.listener).start()
        try:
            async with aiohttp.ClientSession(url) as session:
                traffic = await asyncio.to_thread(Traffic, context, session)
                await traffic.send_history()
                await asyncio.to_thread(context.await_records)
                print(f"The sample traffic is in. Ctrl-C deletes it all.\nOpen {link}", flush=True)
                if self.opens_browser:
                    await asyncio.to_thread(webbrowser.open, link)
                await traffic.keep_sending()
        finally:
            await runner.cleanup()


class _BackdatingSink:
    """Spreads the samples over a week, so that the charts have something to show."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def check_room(self) -> None:
        self._sink.check_room()

    def begin(self, record: Record, room: int) -> None:
        self._sink.begin(record, room)

    def end(self, record: Record) -> None:
        age = record.request_headers.get(AGE_HEADER, "")[:7]
        self._sink.end(replace(record, timestamp_us=record.timestamp_us - (int(age) if age.isdecimal() else 0) * 10**6))
