import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mcp.rig import HERE, LOGIN, PLAIN, TOKEN, Scripted, stdio
from tests.support.budgets import MODELS
from tests.support.gateway import Gateway, config_for

SDK_SERVER = [sys.executable, "-P", str(HERE / "sdk_server.py")]


@pytest.fixture(scope="module")
def scripted_server():
    with Scripted() as server:
        yield server
        server.shutdown()


@pytest.fixture
def scripted(scripted_server):
    scripted_server.seen.clear()
    return scripted_server


@pytest.fixture(scope="module")
def sdk_listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def sdk_over_http(sdk_listener):
    descriptor = sdk_listener.fileno()
    with subprocess.Popen([*SDK_SERVER, str(descriptor)], env={}, pass_fds=[descriptor]) as process:
        yield
        process.kill()


@pytest.fixture(scope="module")
def hub(provider_server, scripted_server, sdk_listener, tmp_path_factory):
    """A gateway with every kind of server. None is started before it is called."""
    folder = tmp_path_factory.mktemp("mcp")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        servers = f"""
{MODELS}
[security]
allow_origins = ["https://app.example"]
[mcp_servers.sdk-http]
url = "http://127.0.0.1:{sdk_listener.getsockname()[1]}/mcp"
[mcp_servers.dead]
url = "http://127.0.0.1:{unanswered.getsockname()[1]}/mcp"
[mcp_servers.scripted]
url = "{scripted_server.url}"
api_key_env = "MCP_TOKEN"
headers.X-Team = "evals"
max_message_bytes = 100_000
[mcp_servers.hasty-http]
url = "{scripted_server.url}"
timeout_seconds = 0.4
{stdio("sdk-stdio", SDK_SERVER)}
{stdio("time", [str(Path(sys.executable).with_name("mcp-server-time")), "--local-timezone", "UTC"])}
{stdio("plain")}
max_message_bytes = 200_000
max_processes = 50
env.MODE = "test"
env_from.LOGIN = "MCP_LOGIN"
cwd = "home"
{stdio("old", [*PLAIN, "old"])}
{stdio("hasty", extra="timeout_seconds = 3")}
{stdio("single", extra="max_processes = 1")}
{stdio("sleepy", extra="idle_seconds = 0.2")}
{stdio("absent", ["no-such-program"])}
"""
        config = config_for(provider_server.url, servers, bodies=None)
        with Gateway(folder, config, env={"MCP_TOKEN": TOKEN, "MCP_LOGIN": LOGIN}) as running:
            running.set_logging(log_input_output=True)
            yield running
