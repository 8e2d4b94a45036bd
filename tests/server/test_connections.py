"""Limits on connections and bodies, at the listener that every command shares. Only the deadlines are shortened."""

import asyncio
import http.client
import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.core.errors import HttpError
from counterfoil.gateway.client import ClientConnection
from counterfoil.gateway.request_body import BodyReader
from counterfoil.gateway.request_info import read_request_info
from counterfoil.server.connections import MAX_HEAD, ConnectionLimits
from counterfoil.server.listener import listen, serve_during
from counterfoil.wire import jsontext

MIB = 1 << 20
GET = b"GET / HTTP/1.1\r\n"


async def measure_body(scope, receive, send):
    client = ClientConnection(read_request_info(scope, ()), receive, send)
    try:
        body = b"" if scope["path"] == "/unread" else await client.read_decoded_body()
        if scope["path"] == "/slow":
            await asyncio.sleep(1.2)
        await client.send_response(200, [], b"%d" % len(body))
    except HttpError as error:
        await client.send_error(error)


@contextmanager
def serving(bodies=None, **limits):
    """Yields a function that opens a connection and sends some bytes on it."""
    done, limits = threading.Event(), ConnectionLimits(sweep_seconds=0.05, **limits)
    with listen("127.0.0.1", 0) as listener, ExitStack() as stack:
        server = serve_during(
            measure_body, {listener: None}, lambda: asyncio.to_thread(done.wait), None, bodies, limits
        )
        (thread := threading.Thread(target=uvloop.run, args=[server])).start()
        stack.callback(thread.join)
        stack.callback(done.set)

        def connect(data=b""):
            connection = stack.enter_context(socket.create_connection(listener.getsockname(), timeout=20))
            connection.sendall(data)
            return connection

        yield connect


def post(size, path="/", extra=""):
    return f"POST {path} HTTP/1.1\r\ncontent-length: {size}\r\n{extra}\r\n".encode()


def response_to(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    body = json.loads(response.read())
    return response.status, body if response.status == 200 else body["error"]["code"]


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


def trickle(connection, byte):
    for _ in range(400):
        if select.select([connection], [], [], 0.05)[0]:
            return
        connection.sendall(byte)
    pytest.fail("the server kept waiting")


def test_a_head_is_served_up_to_its_limits_exactly():
    def head(size):
        return (GET + b"x: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    with serving() as connect:
        connection = connect()
        for _ in range(3):
            connection.sendall(head(MAX_HEAD))
            assert response_to(connection) == (200, 0)
        assert response_to(connect(head(MAX_HEAD + 1))) == (431, "headers_too_large")
        assert response_to(connect(b"GET /" + b"a" * MAX_HEAD)) == (431, "headers_too_large")
        assert response_to(connect(GET + b"x: y\r\n" * 256 + b"\r\n")) == (200, 0)
        assert response_to(connect(GET + b"x: y\r\n" * 257 + b"\r\n")) == (431, "headers_too_large")


def test_trailers_and_pipelined_requests_are_bounded_too():
    with serving() as connect:
        chunked = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n0\r\n"
        assert response_to(connect(chunked + b"x: y\r\n\r\n")) == (200, 1)
        assert is_closed(connect(chunked + b"x: " + b"a" * 2 * MAX_HEAD))
        assert is_closed(connect((GET + b"\r\n") * 100))


def test_a_head_has_a_deadline_but_a_slow_response_has_none():
    with serving(head_seconds=0.5, idle_seconds=1) as connect:
        silent, half, slow, used = connect(), connect(GET), connect(post(0, "/slow")), connect(post(0))
        assert response_to(used) == (200, 0)
        trickle(trickling := connect(GET + b"x: "), b"a")
        assert response_to(trickling) == response_to(half) == (408, "request_timeout")
        assert response_to(slow) == (200, 0)
        assert is_closed(silent) and is_closed(used)
        unread = connect(post(MIB, "/unread"))
        assert response_to(unread) == (200, 0)
        trickle(unread, b"a")
        assert is_closed(unread)


def test_the_oldest_waiting_connections_make_room():
    with serving(max_idle=2) as connect:
        oldest = connect()
        assert not select.select([oldest], [], [], 0.2)[0]
        newer = [connect(), connect()]
        assert is_closed(oldest) and not select.select(newer, [], [], 0.1)[0]
    with serving(max_partial_heads=1) as connect:
        oldest = connect(GET)
        assert response_to(connect(post(0))) == (200, 0)
        newest = connect(GET)
        assert response_to(oldest) == (408, "request_timeout")
        newest.sendall(b"\r\n")
        assert response_to(newest) == (200, 0)


def test_a_body_may_not_stall_or_trickle_but_may_take_long():
    with serving(BodyReader(stall_seconds=0.7)) as connect:
        stalled, steady = connect(post(100) + b"half"), connect(post(10 << 14))
        for _ in range(10):
            select.select([], [], [], 0.1)
            steady.sendall(b"a" * (1 << 14))
        assert response_to(steady) == (200, 10 << 14)
        trickle(trickling := connect(post(10_000)), b"a")
        assert response_to(stalled) == response_to(trickling) == (408, "request_timeout")
        assert is_closed(stalled)


@pytest.mark.parametrize("wait_seconds", [0.1, 20])
def test_a_large_body_waits_for_room_while_ordinary_ones_pass(wait_seconds):
    def announce(size):
        return connect(post(size, extra="expect: 100-continue\r\n"))

    with serving(BodyReader(in_flight_mb=6, wait_seconds=wait_seconds)) as connect:
        first = announce(2 * MIB)
        assert first.recv(100).startswith(b"HTTP/1.1 100")
        second = announce(2 * MIB)
        assert response_to(connect(post(200_000) + b"a" * 200_000)) == (200, 200_000)
        if wait_seconds < 1:
            assert response_to(second) == (503, "server_busy")
            second = None
        else:
            assert not select.select([second], [], [], 0.1)[0]
        first.close()
        (second := second or announce(2 * MIB)).sendall(b"a" * 2 * MIB)
        assert response_to(second) == (200, 2 * MIB)
        assert response_to(connect(post(5 * MIB) + b"a" * 5 * MIB)) == (200, 5 * MIB)  # alone, any body fits


def test_bodies_of_unknown_size_never_all_wait_for_each_other():
    def send(connection):
        connection.sendall((b"100000\r\n" + b"a" * MIB + b"\r\n") * 5 + b"0\r\n\r\n")
        return response_to(connection)

    start = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n200000\r\n" + b"a" * 2 * MIB + b"\r\n"
    with serving(BodyReader(in_flight_mb=24)) as connect, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(send, [connect(start), connect(start)])) == [(200, 7 * MIB)] * 2


TEXT = st.text('a,[{"\\')
JSON = st.recursive(TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=20)


@given(JSON, st.integers(1, 9))
def test_values_are_counted_wherever_the_text_is_cut(value, part_size):
    def count(value):
        if not isinstance(value, list | dict):
            return 0
        return max(len(value), 1) + sum(map(count, value.values() if isinstance(value, dict) else value))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsontext, "_COUNTED_AT_ONCE", part_size)
        assert jsontext.count_values(json.dumps(value).encode()) == count(value)
