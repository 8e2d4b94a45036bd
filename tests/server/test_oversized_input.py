"""Oversized input on every kind of route, under a memory cap, while ordinary calls go on."""

import gzip
import json
import re
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.budgets import at_once
from tests.support.gateway import Gateway, config_for, eventually
from tests.support.people import bearer, code_of
from tests.support.recording import Studio, asks
from tests.support.samples import CHAT
from tests.support.sidecar import Sidecar, billed
from tests.support.sizes import size

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")

MIB = 1 << 20
MEMORY_CAP = 512_000_000
EMPTY_OBJECTS = b"[" + b"{}," * 4_000_000 + b"{}]"
TURN = [{"role": "user", "content": "an ordinary turn " * 12_000}]
GZIP = {"content-encoding": "gzip"}


def request_with(field, value):
    return b'{"model":"gpt-4o-mini","max_tokens":10,"%s":%s}' % (field.encode(), value)


def long_text(length):
    return request_with("messages", b'[{"role":"user","content":"%s"}]' % (b"a, [b], {c}, d. " * (length // 16)))


@contextmanager
def capped_and_busy(server, call):
    """Caps the server's memory, and demands that an agent's turns are answered throughout."""
    # The kernel counts untouched thread stacks too, so they are added to its cap. The peak is checked exactly.
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP + 128 * MIB,) * 2)
    done, statuses = threading.Event(), []

    def keep_calling():
        while not done.wait(0.1):
            statuses.append(call().status_code)

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(keep_calling)
        try:
            yield
        finally:
            done.set()
        calling.result()
    assert {*statuses, call().status_code} == {200}
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) * 1024
    assert peak < MEMORY_CAP
    assert "MemoryError" not in server.output


def refuses_a_huge_header(server, path):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nx: ".encode())
        with pytest.raises(ConnectionError):
            for _ in range(100):
                connection.sendall(b"a" * MIB)
    return server.http.post(path, headers={"x": "a" * (64 << 10)}).status_code == 431


def answer_large_calls_slowly(provider, reply):
    def script(exchange):
        provider.received.clear()  # or this process would hold them all
        if len(exchange.body) > MIB:
            threading.Event().wait(0.3)
        exchange.reply(reply)

    provider.script = script


@pytest.fixture(scope="module")
def server(provider_server, tmp_path_factory):
    extra = f"""
[mcp_servers.tools]
url = "{provider_server.origin}/mcp"
[providers.claude]
base_url = "{provider_server.url}"
protocols = ["messages"]
[models.translated]
providers = ["claude"]
"""
    with Gateway(tmp_path_factory.mktemp("capped"), config_for(provider_server.url, extra)) as running:
        running.capped = bearer(running.new_key("capped", budget_usd=100_000))
        yield running


@pytest.fixture
def busy(server, provider):
    answer_large_calls_slowly(provider, CHAT.reply)
    with capped_and_busy(server, lambda: CHAT.call(server, messages=TURN)):
        yield server


def test_huge_headers_and_unfinished_requests_without_a_key(busy):
    for path in (CHAT.path, "/servers/tools/mcp", "/api/health", "/v1/logs/batch", "/login"):
        assert refuses_a_huge_header(busy, path)
    for path in ("/api/auth/login", "/login"):
        refusal = busy.http.post(path, content=b"a" * 70_000, headers={"origin": busy.url})
        assert refusal.status_code == 413 and "64 KiB" in refusal.text
    assert "1,000 fields" in busy.http.post("/login", content=b"a&" * 1000, headers={"origin": busy.url}).text
    half_head = b"GET / HTTP/1.1\r\nx: " + b"a" * 60_000
    half_login = b"POST /api/auth/login HTTP/1.1\r\ncontent-length: 60001\r\n\r\n" + b"a" * 60_000
    with ExitStack() as stack:
        for data in [b"", half_head, half_login] * 300:
            with suppress(ConnectionError):
                stack.enter_context(socket.create_connection(("127.0.0.1", busy.port))).sendall(data)
        assert CHAT.call(busy, messages=TURN).status_code == busy.http.get("/api/health").status_code == 200
        eventually(lambda: code_of(busy.http.post("/api/auth/login", json={})) == (503, "server_busy"))


def test_too_many_json_values_are_refused_on_every_kind_of_route(busy):
    def refused(path, body, headers=None):
        reply = busy.http.post(path, content=body, headers=headers)
        return reply.status_code == 413 and "500,000 JSON values" in reply.text

    for path, field in (("/v1/responses", "input"), (CHAT.path, "messages"), ("/v1/messages", "messages")):
        body = gzip.compress(request_with(field, EMPTY_OBJECTS), 1)
        assert all(at_once(4, lambda: refused(path, body, GZIP | busy.capped)))  # noqa: B023
    assert refused(CHAT.path, body, GZIP | {"content-type": "multipart/form-data; boundary=x"})
    assert refused("/servers/tools/mcp", b'{"jsonrpc":"2.0","id":1,"method":"ping","params":%s}' % EMPTY_OBJECTS)
    assert refused("/v1/logs/batch", EMPTY_OBJECTS[: 2 * MIB])
    assert refused("/api/api-keys", EMPTY_OBJECTS[:MIB])

    arguments = json.dumps({"a": [{}] * 100_000})
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    inside = CHAT.call(busy, model="translated", messages=[{"role": "assistant", "tool_calls": [call] * 30}])
    assert inside.status_code == 400 and "500,000 JSON values" in inside.text


def test_what_is_under_the_limits_is_served(busy):
    most_values = request_with("input", b"[" + b"{}," * 249_000 + b"{}]")
    replies = at_once(6, lambda: busy.http.post("/v1/responses", content=most_values, headers=busy.capped))
    assert {reply.status_code for reply in replies} == {200}
    largest = gzip.compress(long_text(63 * MIB), 1)
    assert busy.http.post(CHAT.path, content=largest, headers=GZIP | busy.capped).status_code == 200


@pytest.mark.parametrize("form", ["plain", "chunked", "gzip"])
def test_twelve_large_bodies_at_once(busy, form):
    body = long_text(size(24, full=48) * MIB)
    body = gzip.compress(body, 1) if form == "gzip" else body

    def send():
        parts = (body[start : start + MIB] for start in range(0, len(body), MIB))
        headers = {"plain": {"content-length": str(len(body))}, "chunked": {}, "gzip": GZIP}[form]
        return busy.http.post(CHAT.path, content=parts, headers=headers)

    replies = at_once(12, send)
    refusals = {(*code_of(reply), reply.headers["retry-after"]) for reply in replies if reply.status_code != 200}
    assert refusals <= {(503, "server_busy", "1")}
    assert sum(reply.status_code == 200 for reply in replies) >= 2


def test_the_sidecar_has_the_same_limits(provider, tmp_path):
    answer_large_calls_slowly(provider, billed(0))
    path, body = "/api/v1/chat/completions", gzip.compress(long_text(31 * MIB), 1)
    with Sidecar(tmp_path, provider) as sidecar, capped_and_busy(sidecar, lambda: sidecar.chat(messages=TURN)):
        assert refuses_a_huge_header(sidecar, path)
        assert sidecar.http.post(path, content=request_with("messages", EMPTY_OBJECTS)).status_code == 413
        assert "32 MiB" in sidecar.http.post(path, content=body * 2, headers=GZIP).text
        statuses = at_once(3, lambda: sidecar.http.post(path, content=body, headers=GZIP).status_code)
        assert 200 in statuses and set(statuses) <= {200, 503}


def test_record_has_the_same_limits(provider, tmp_path):
    provider.replies(CHAT.reply)
    long_header = asks(CHAT) | {"headers": {"x": "a" * (64 << 10)}}
    many_values = asks(CHAT, messages=[{}] * 300_000)
    assert Studio(tmp_path, provider).record([long_header, many_values, asks(CHAT)]).statuses == [431, 413, 200]
