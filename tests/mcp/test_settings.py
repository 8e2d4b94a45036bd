import asyncio
import socket
from types import SimpleNamespace

import aiohttp
import pytest
import uvloop

from counterfoil.config import Config, LoggingSettings
from counterfoil.config.load import load_config, load_worker_config
from counterfoil.config.types import McpServer
from counterfoil.core.errors import ConfigError
from counterfoil.gateway.client import ClientConnection
from counterfoil.gateway.request_info import read_request_info
from counterfoil.mcp.proxy import McpProxy
from counterfoil.records.privacy import LivePrivacyFilter
from counterfoil.records.record import Caller
from counterfoil.server.listener import listener_url, serve_during
from tests.mcp.rig import PLAIN, is_gone, stdio


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("", "needs either a url or a command"),
        ('url = "http://a"\ncommand = ["b"]', "needs either a url or a command"),
        ('url = "http://me:pw@a"', "no password"),
        ('url = "http://a"\ncwd = "b"', "cwd: is only for a server with a command"),
        ('url = "http://a"\nheaders_env.X-Key = "ABSENT"', "X-Key: the variable ABSENT is not set"),
        ('url = "http://a"\nheaders.X = "a\\nb"', "headers: must be a table of headers"),
        ('command = "npx server"', "must be a list of a program and its arguments"),
        ('command = ["npx"]\nargs = ["server"]', "arguments go into the command"),
        ('url = "http://a"\n[mcp_servers."b/c"]', "a name goes into a URL"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, table, cause):
    (path := tmp_path / "counterfoil.toml").write_text(f"[mcp_servers.a]\n{table}")
    with pytest.raises(ConfigError, match=cause):
        load_config(path, None, {})


def test_a_worker_needs_no_variable_of_a_server(tmp_path):
    (path := tmp_path / "counterfoil.toml").write_text(stdio("a"))
    assert load_worker_config(path).mcp_servers == ()
    config = load_config(path, None, {"MCP_TOKEN": "made-up"})
    assert "made-up" not in repr(config)


def test_a_reload_keeps_unchanged_servers_and_lets_open_operations_finish():
    records = []

    def config(**mode_by_name):
        servers = (McpServer(name, command=tuple(PLAIN), env={"MODE": mode}) for name, mode in mode_by_name.items())
        return Config(mcp_servers=tuple(servers))

    def nothing(*_):
        pass

    anyone = SimpleNamespace(
        identify=lambda _: asyncio.sleep(0, Caller(key_id=1)),
        check_budget=lambda _: asyncio.sleep(0),
        check_server=nothing,
        admit=lambda _: asyncio.sleep(0),
    )
    sink = SimpleNamespace(check_room=nothing, begin=nothing, end=records.append)
    proxy = McpProxy(
        config(same="", changed="", removed=""), {}, LivePrivacyFilter(LoggingSettings(), ()), anyone, sink, len
    )

    async def app(scope, receive, send):
        await proxy.serve(ClientConnection(read_request_info(scope, ()), receive, send))

    async def use():
        async with aiohttp.ClientSession(listener_url(listener)) as http:
            sessions, pids = {}, {}

            async def post(name, method, id=1, /, **params):
                message = {"method": method, "params": params} | ({"id": id} if id else {})
                return await http.post(f"/servers/{name}/mcp", json=message, headers=sessions.get(name))

            async def pid_of(name):
                return (await (await post(name, "tools/call", name="echo")).json())["result"]["pid"]

            for name in ("same", "changed", "removed"):
                sessions[name] = {"mcp-session-id": (await post(name, "initialize")).headers["mcp-session-id"]}
                pids[name] = await pid_of(name)
            standing = await http.get("/servers/changed/mcp", headers=sessions["changed"])
            held = await post("changed", "tools/call", name="hold", _meta={"progressToken": 1})

            proxy.load(config(same="", changed="new"))

            assert await pid_of("same") == pids["same"]
            assert [(await post(name, "ping", 2)).status for name in ("changed", "removed")] == [404, 404]
            assert not is_gone(pids["changed"])
            assert (await post("changed", "notifications/release", None)).status == 202
            assert b'"result"' in await held.read()
            await standing.read()
            async with asyncio.timeout(20):
                while not (is_gone(pids["changed"]) and is_gone(pids["removed"])):
                    await asyncio.sleep(0.02)
            del sessions["changed"]
            assert (await post("changed", "initialize")).status == 200
        await proxy.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvloop.run(serve_during(app, {listener: None}, use))
    stops = [record.metadata["mcp_reason"] for record in records if record.endpoint.endswith("server_stop")]
    assert ["settings changed" in reason for reason in stops].count(True) == 2 and len(stops) == 4
