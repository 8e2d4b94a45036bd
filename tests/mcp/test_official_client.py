"""The official client, through the proxy, to real servers."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from tests.mcp.rig import Caller
from tests.support.gateway import NO_CERTIFICATES

SERVERS = ("sdk-stdio", "sdk-http")
VERSIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}


@asynccontextmanager
async def connected(caller, **options):
    async with (
        httpx2.AsyncClient(headers=caller.headers, timeout=60, trust_env=False, verify=NO_CERTIFICATES) as http,
        Client(streamable_http_client(caller.gateway.url + caller.path, http_client=http), **options) as client,
    ):
        yield client


async def use_everything(caller, mode):
    progress = []

    async def note(done, total, message):
        progress.append((done, total))

    async def answer(context, params):
        return ElicitResult(action="accept", content={"name": "Ada"})

    async with connected(caller, mode=mode, elicitation_callback=answer) as client:
        assert client.protocol_version == VERSIONS[mode]
        await client.list_tools()
        added = await client.call_tool("add", {"a": 2, "b": 3}, progress_callback=note)
        assert (added.content[0].text, progress) == ("5", [(1, 2)])
        assert (await client.call_tool("fail")).is_error
        await client.list_resources()
        assert (await client.read_resource("notes://today")).contents[0].text == "Buy milk"
        await client.list_prompts()
        assert (await client.get_prompt("review", {"code": "x"})).messages[0].content.text == "Review x"
        if mode == "legacy":
            assert (await client.call_tool("greet")).content[0].text == "Hello, Ada"
        else:
            async with client.listen(tools_list_changed=True) as changes:
                await client.call_tool("announce")
                assert type(await anext(aiter(changes))).__name__ == "ToolsListChanged"


async def ask_the_time(caller):
    async with connected(caller) as client:
        return await client.call_tool("get_current_time", {"timezone": "Asia/Tokyo"})


@pytest.fixture(scope="module")
def visits(hub, sdk_over_http):
    """All at once, since each server takes a second to start. Gives the finished tasks, with their callers."""

    async def visit_all():
        tasks = {"time": asyncio.create_task(ask_the_time(Caller(hub, "time")))}
        tasks |= {
            (server, mode): asyncio.create_task(use_everything(caller, mode))
            for (server, mode), caller in callers.items()
        }
        await asyncio.wait(tasks.values())
        return tasks

    callers = {(server, mode): Caller(hub, server) for server in SERVERS for mode in VERSIONS}
    with pytest.MonkeyPatch.context() as patch:
        # On a busy machine the client would take a server that is slow to start for an old one.
        patch.setattr("mcp.client.session.DISCOVER_TIMEOUT_SECONDS", 60)
        return asyncio.run(visit_all()), callers


@pytest.mark.parametrize("mode", VERSIONS)
@pytest.mark.parametrize("server", SERVERS)
def test_everything_works_and_each_operation_has_one_row(visits, server, mode):
    task, caller = (each[server, mode] for each in visits)
    task.result()

    last = [("tool_call", "greet")] if mode == "legacy" else [("listen", None), ("tool_call", "announce")]
    process = {"auto": 1, "legacy": 2}[mode] if server == "sdk-stdio" else 0
    rows = caller.rows(7 + len(last) + process)
    rows = [row for row in rows if row["log_metadata"]["mcp_resource_type"] != "server"]
    assert [(row["log_metadata"]["mcp_operation"], row["log_metadata"]["mcp_resource_name"]) for row in rows] == [
        *[("tool_list", None), ("tool_call", "add"), ("tool_call", "fail")],
        *[("resource_list", None), ("resource_read", "notes://today")],
        *[("prompt_list", None), ("prompt_get", "review"), *last],
    ]
    listed, added, failed = rows[:3]
    assert listed["log_metadata"]["mcp_result_summary"] == {"count": 4, "names": ["add", "fail", "greet", "announce"]}
    assert (added["log_type"], added["endpoint"]) == ("mcp", f"/mcp/{server}/tool_call")
    assert added["log_metadata"]["mcp_arguments"] == {"a": 2, "b": 3}
    assert added["log_metadata"]["mcp_result_summary"]["content"][0]["text"] == "5"
    assert [row for row in rows if row["outcome"] != "success"] == [failed]
    assert (failed["outcome"], failed["error_message"]) == ("failure", "The tool reported a failure.")


def test_a_published_server_works(visits):
    tasks, _ = visits
    assert json.loads(tasks["time"].result().content[0].text)["datetime"].endswith("+09:00")


def test_the_client_shows_why_it_was_refused(hub):
    async def use():
        async with connected(Caller(hub, "time", allowed_mcp_servers=[])):
            pass

    with pytest.RaisesGroup(
        pytest.RaisesExc(MCPError, match="allowed_mcp_servers"), flatten_subgroups=True, allow_unwrapped=True
    ):
        asyncio.run(use())
