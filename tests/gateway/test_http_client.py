"""The client that reaches providers, against servers on loopback that answer well and badly."""

import asyncio
import dataclasses
import gzip
import os
import socket
import ssl
import struct
import zlib
from base64 import b64encode
from contextlib import AsyncExitStack, suppress
from functools import wraps
from inspect import signature

import pytest
import trustme
import uvloop
from msgspec.structs import replace

from counterfoil.config import load_config
from counterfoil.core.errors import ProviderError
from counterfoil.upstream import connections
from counterfoil.upstream.base import ProviderRequest, SendState
from counterfoil.upstream.http_client import HttpUpstream
from counterfoil.wire.registry import get_registry

HEAD = b"HTTP/1.1 200 OK\r\n"
OK = HEAD + b"content-length: 2\r\n\r\nok"
CHUNKED = HEAD + b"transfer-encoding: chunked\r\n\r\n"
AUTHORITY = trustme.CA()
both_schemes = pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])


class Peer:
    """A server's end of one connection."""

    def __init__(self, reader, writer):
        self.reader, self.writer, self.write = reader, writer, writer.write
        self.heads, self.bodies, self.ended = [], [], asyncio.Event()

    async def head(self):
        self.heads.append(head := await self.reader.readuntil(b"\r\n\r\n"))
        return head

    async def request(self):
        size = (await self.head()).partition(b"content-length: ")[2].partition(b"\r\n")[0]
        self.bodies.append(await self.reader.readexactly(int(size or 0)))

    def reset(self):
        self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()


class Network(AsyncExitStack):
    async def serve(self, script, tls=False, name="127.0.0.1"):
        """Gives the server's URL and the list of its connections."""
        peers, context = [], ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) if tls else None
        if context:
            AUTHORITY.issue_cert(name).configure_cert(context)

        async def accept(reader, writer):
            peers.append(peer := Peer(reader, writer))
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                await script(peer)
            writer.close()
            peer.ended.set()

        server = await asyncio.start_server(accept, "127.0.0.1", 0, ssl=context)
        self.callback(server.close)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}", peers

    def client(self, url, connect_seconds=20, **env):
        config = load_config(None, f"{url}/v1", {})
        config = dataclasses.replace(config, timeouts=replace(config.timeouts, connect_seconds=connect_seconds))
        client = Client(HttpUpstream(config, env), config.providers[0])
        self.push_async_callback(client.upstream.close)
        return client

    async def client_of(self, script, tls=False):
        url, peers = await self.serve(script, tls)
        return self.client(url), peers


class Client:
    def __init__(self, upstream, provider):
        self.upstream, self._provider = upstream, provider

    def send(self, method="POST", path="/chat", headers=None, body=b"{}", read_body=None, is_wanted=True):
        self.state, chat = SendState((), is_wanted=is_wanted), get_registry().protocol_at("/v1/chat/completions")
        request = ProviderRequest(self._provider, chat, method, path, headers or {}, body, "", None, read_body)
        return self.upstream.send(request, self.state)

    async def get(self, **options):
        return await read_all(await self.send(**options))

    async def failure(self, **options):
        with pytest.raises(ProviderError) as raised:
            await self.get(**options)
        return f"{raised.value.code}: {raised.value.message}"


async def read_all(response):
    body = bytearray()
    try:
        while chunk := await response.read():
            body += chunk
    finally:
        response.close()
    return body


def answering(reply):
    async def script(peer):
        while True:
            await peer.request()
            peer.write(reply)

    return script


def closing_after(*pieces):
    async def script(peer):
        await peer.request()
        for piece in pieces:
            peer.write(piece)
            await asyncio.sleep(0.001)

    return script


async def silent(peer):
    await peer.reader.read()


async def until(check):
    while not check():
        await asyncio.sleep(0.005)


def on_a_network(test):
    """Runs a test on the server's event loop, with a `Network` as its first argument."""

    async def run(**arguments):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        async with asyncio.timeout(60), Network() as network:
            await test(network, **arguments)
        assert not errors

    @wraps(test)
    def wrapper(**arguments):
        uvloop.run(run(**arguments))

    wrapper.__signature__ = signature(test).replace(parameters=list(signature(test).parameters.values())[1:])
    return wrapper


@pytest.fixture(autouse=True, scope="module")
def _trusted_authority():
    with AUTHORITY.cert_pem.tempfile() as path, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", path)
        yield


# Requests and responses


@on_a_network
async def test_a_request_is_sent_as_it_was_given(network):
    url, peers = await network.serve(answering(OK))
    await network.client(url).get(path="/a b\r\n?c=%2F", headers={"user-agent": "agent/1", "x-name": "Zoë"})
    assert peers[0].heads[0].decode().split("\r\n") == [
        "POST /v1/a%20b%0D%0A?c=%2F HTTP/1.1",
        f"host: {url.removeprefix('http://')}",
        *("accept: */*", "accept-encoding: identity", "user-agent: agent/1", "x-name: Zoë", "content-length: 2"),
        *("", ""),
    ]
    assert peers[0].bodies == [b"{}"]


@pytest.mark.parametrize("headers", [{"x-a": "1\r\nx-b: 2"}, {"x-a": "1\nb"}, {"x\ra": "1"}, {"x-a": "\0"}])
@on_a_network
async def test_a_header_cannot_start_another(network, headers):
    client, peers = await network.client_of(answering(OK))
    assert "control character" in await client.failure(headers=headers)
    assert not (peers or client.state.may_be_billed)


def compressed(encoding, body):
    return HEAD + b"content-encoding: %b\r\ncontent-length: %d\r\n\r\n%b" % (encoding, len(body), body)


READABLE = {
    "length": OK,
    "chunks with an extension and a trailer": CHUNKED + b"1;a=b\r\no\r\n1 \r\nk\r\n0\r\nx-late: 1\r\n\r\n",
    "ended by closing": HEAD + b"\r\nok",
    "HTTP/1.0": b"HTTP/1.0 200 OK\r\n\r\nok",
    "after interim responses": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nx-late: 1\r\n\r\n" + OK,
    "bare line feeds": OK.replace(b"\r\n", b"\n"),
    "no reason": OK.replace(b" OK", b""),
    "a control character": OK.replace(HEAD, HEAD + b"x-late: a\x01b\r\n"),
    "gzip in two members": compressed(b"gzip", gzip.compress(b"o") + gzip.compress(b"k")),
    "deflate": compressed(b"deflate", zlib.compress(b"ok")),
    "bare deflate": compressed(b"Deflate", zlib.compress(b"ok", wbits=-15)),
}


@pytest.mark.parametrize("reply", READABLE.values(), ids=READABLE)
@on_a_network
async def test_a_response_is_read_however_it_is_cut(network, reply):
    for size in (1, 7, len(reply)):
        pieces = [reply[start : start + size] for start in range(0, len(reply), size)]
        client, _ = await network.client_of(closing_after(*pieces))
        response = await client.send()
        assert (response.status, await read_all(response)) == (200, b"ok")
        assert b"x-late" not in dict(response.headers)


@pytest.mark.parametrize(
    ("method", "reply"), [("HEAD", OK.removesuffix(b"ok")), ("DELETE", b"HTTP/1.1 204 No Content\r\n\r\n")]
)
@on_a_network
async def test_a_response_without_a_body_is_not_waited_for(network, method, reply):
    client, _ = await network.client_of(answering(reply))
    assert [await client.get(method=method, body=b"") for _ in range(2)] == [b"", b""]


UNREADABLE = {
    "nothing": (b"", "closed the connection without a response"),
    "half a head": (HEAD + b"content-", "closed the connection without a response"),
    "another protocol": (b"SSH-2.0-secret\r\n", "not valid HTTP"),
    "two lengths": (OK.replace(HEAD, HEAD + b"content-length: 1\r\n"), "not valid HTTP"),
    "a length and chunks": (CHUNKED.replace(HEAD, HEAD + b"content-length: 1\r\n"), "not valid HTTP"),
    "a bad header name": (OK.replace(HEAD, HEAD + b"a(b: 1\r\n"), "not valid HTTP"),
    "an upgrade": (b"HTTP/1.1 101 Go\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n", "not valid HTTP"),
    "many headers": (HEAD + b"a: b\r\n" * 300 + b"\r\n", "not valid HTTP"),
    "an endless header": (HEAD + b"a: " + b"b" * (2 << 20), "headers are too large"),
    "endless interim responses": (b"HTTP/1.1 100 Continue\r\n\r\n" * 50_000, "headers are too large"),
    "a short body": (OK[:-1], "broke off"),
    "no last chunk": (CHUNKED + b"2\r\nok\r\n", "broke off"),
    "a space before the colon, and no last chunk": (CHUNKED.replace(b":", b" :") + b"2\r\nok\r\n", "broke off"),
    "a bad chunk": (CHUNKED + b"2\r\nok\r\nsecret\r\n", "broke off"),
    "short gzip": (compressed(b"gzip", gzip.compress(b"ok")[:-4]), "broke off"),
    "bad gzip": (compressed(b"gzip", b"secret"), "broke off"),
    "brotli": (compressed(b"br", b"secret"), "compressed its response as br"),
}


@pytest.mark.parametrize(("reply", "problem"), UNREADABLE.values(), ids=UNREADABLE)
@on_a_network
async def test_a_bad_response_is_named_in_our_own_words(network, reply, problem):
    client, peers = await network.client_of(closing_after(reply))
    assert problem in (failure := await client.failure())
    assert "secret" not in failure
    assert (len(peers), client.state.may_be_billed) == (1, True)


@both_schemes
@on_a_network
async def test_a_reset_does_not_pass_for_the_end_of_a_body(network, tls):
    client, peers = await network.client_of(answering(HEAD + b"\r\nhalf"), tls)
    response = await client.send()
    assert await response.read() == b"half"
    peers[0].reset()
    with pytest.raises(ProviderError, match="broke off"):
        await read_all(response)


@on_a_network
async def test_gzip_is_inflated_a_piece_at_a_time(network):
    client, _ = await network.client_of(answering(compressed(b"gzip", gzip.compress(bytes(4 << 20)))))
    response, sizes = await client.send(), []
    while chunk := await response.read():
        sizes.append(len(chunk))
    assert (sum(sizes), max(sizes)) == (4 << 20, 256 << 10)


# Connections


@both_schemes
@on_a_network
async def test_connections_are_shared_in_turn_and_never_at_once(network, tls):
    async def echo(peer):
        while True:
            await peer.request()
            peer.write(OK[:-2] + peer.bodies[-1])

    client, peers = await network.client_of(echo, tls)
    bodies = [b"%02d" % number for number in range(8)]
    for _ in range(3):
        assert await asyncio.gather(*(client.get(body=body) for body in bodies)) == bodies
    assert len(peers) == 8


@pytest.mark.parametrize(
    "reply",
    [OK.replace(HEAD, HEAD + b"connection: close\r\n"), OK.replace(b"1.1", b"1.0"), OK + OK[:-2] + b"no", OK + b"?"],
    ids=["close", "HTTP/1.0", "a second response", "more bytes"],
)
@on_a_network
async def test_a_doubtful_connection_is_not_used_again(network, reply):
    client, peers = await network.client_of(answering(reply))
    assert [await client.get(), await client.get(), len(peers)] == [b"ok", b"ok", 2]


@both_schemes
@on_a_network
async def test_what_arrives_on_an_idle_connection_answers_no_request(network, tls):
    client, peers = await network.client_of(answering(OK), tls)
    await client.get()
    peers[0].write(b"HTTP/1.1 408 Timeout\r\ncontent-length: 0\r\n\r\n")
    await peers[0].ended.wait()
    assert await client.get() == b"ok"


@both_schemes
@pytest.mark.parametrize("resets", [False, True], ids=["closed", "reset"])
@on_a_network
async def test_a_stale_connection_is_replaced(network, tls, resets):
    async def answer_once(peer):
        await closing_after(OK)(peer)
        await peer.request()
        if resets:
            peer.reset()

    client, peers = await network.client_of(answer_once, tls)
    await asyncio.gather(client.get(), client.get())
    assert await client.get() == b"ok"
    assert sorted(len(peer.bodies) for peer in peers) == [1, 1, 2]


@pytest.mark.parametrize(("last_bytes", "is_wanted"), [(b"HTTP/1.1 2", True), (b"", False)], ids=["begun", "unwanted"])
@on_a_network
async def test_a_request_that_may_be_billed_is_not_sent_again(network, last_bytes, is_wanted):
    async def script(peer):
        await closing_after(OK)(peer)
        await closing_after(last_bytes)(peer)

    client, peers = await network.client_of(script)
    await client.get()
    assert "without a response" in await client.failure(is_wanted=is_wanted)
    assert (len(peers), client.state.may_be_billed) == (1, True)


@on_a_network
async def test_idle_connections_are_closed_after_a_while(network, monkeypatch):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 0.05)
    client, peers = await network.client_of(answering(OK))
    for turn in range(2):
        assert await client.get() == b"ok"
        await peers[turn].ended.wait()


@on_a_network
async def test_a_call_that_never_connects_is_not_billed(network):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        refused = network.client(f"http://127.0.0.1:{bound.getsockname()[1]}")
        assert "nothing accepts connections" in await refused.failure()
    url, peers = await network.serve(silent)
    stalled = network.client(url.replace("http:", "https:"), connect_seconds=0.3)
    assert "provider_timeout" in await stalled.failure()
    assert not (refused.state.may_be_billed or stalled.state.may_be_billed)
    await until(lambda: all(peer.ended.is_set() for peer in peers))


@on_a_network
async def test_a_host_is_looked_up_once_for_a_burst_and_again_after_a_failure(network, monkeypatch):
    url, _ = await network.serve(answering(OK), tls=True, name="models.example")
    client, asked = network.client(url.replace("127.0.0.1", "models.example")), []

    async def look_up(loop, host, port, **options):
        if host == "127.0.0.1":
            return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        asked.append(host)
        if len(asked) == 1:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", each)) for each in (refusing, port)]

    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", look_up)
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        refusing = bound.getsockname()[1]
        assert "host name was not found" in await client.failure()
        assert await asyncio.gather(*(client.get() for _ in range(4))) == [b"ok"] * 4
    assert asked == ["models.example"] * 2


def resolve_to(ports, monkeypatch):
    """Gives models.example an address for each of these loopback ports."""

    async def look_up(loop, host, port, **options):
        found = ports if host == "models.example" else [port]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", each)) for each in found]

    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", look_up)


@on_a_network
async def test_new_connections_take_the_addresses_of_a_host_in_turn(network, monkeypatch):
    replicas = [await network.serve(closing_after(HEAD + b"\r\n" + name)) for name in (b"a", b"b", b"c")]
    ports = [int(url.rpartition(":")[2]) for url, _ in replicas]

    resolve_to(ports, monkeypatch)
    client = network.client("http://models.example")
    assert [await client.get() for _ in range(4)] == [b"a", b"b", b"c", b"a"]


# TLS and proxies


@on_a_network
async def test_a_certificate_must_name_the_host(network):
    url, peers = await network.serve(answering(OK), tls=True, name="other.example")
    assert "certificate is not trusted" in await network.client(url).failure()
    assert not any(peer.heads for peer in peers)


@on_a_network
async def test_a_server_without_tls_fails_the_handshake(network):
    async def plain(peer):
        peer.write(OK)
        await silent(peer)

    url, _ = await network.serve(plain)
    assert "handshake failed" in await network.client(url.replace("http:", "https:")).failure()


@on_a_network
async def test_a_failed_handshake_goes_on_to_the_next_address(network, monkeypatch):
    async def plain(peer):
        peer.write(OK)
        await silent(peer)

    async def reset(peer):
        await peer.reader.read(1)
        peer.reset()

    servers = [await network.serve(plain), await network.serve(reset)]
    servers.append(await network.serve(answering(OK), tls=True, name="models.example"))
    ports = [int(url.rpartition(":")[2]) for url, _ in servers]

    resolve_to(ports, monkeypatch)
    assert await network.client("https://models.example").get() == b"ok"
    assert [len(peers) for _, peers in servers] == [1, 1, 1]

    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        ports[1:] = [not_listening.getsockname()[1]]
        assert "handshake failed" in await network.client("https://models.example").failure()


async def tunnel(peer):
    async def copy(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    host, port = (await peer.head()).split()[1].decode().split(":")
    reader, writer = await asyncio.open_connection(host, port)
    peer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    await asyncio.gather(copy(peer.reader, writer), copy(reader, peer.writer))


def with_login(url):
    return url.replace("//", "//me:p%40ss@")


LOGIN = b"proxy-authorization: Basic %b\r\n" % b64encode(b"me:p@ss")


@both_schemes
@on_a_network
async def test_a_tunnel_keeps_each_login_from_the_other_party(network, tls):
    url, peers = await network.serve(answering(OK), tls=True)
    proxy, tunnels = await network.serve(tunnel, tls)
    client = network.client(url, HTTPS_PROXY=with_login(proxy))
    assert [await client.get(headers={"x-api-key": "secret"}) for _ in range(2)] == [b"ok"] * 2
    address = url.removeprefix("https://").encode()
    assert [each.heads for each in tunnels] == [
        [b"CONNECT %b HTTP/1.1\r\nhost: %b\r\n%b\r\n" % (address, address, LOGIN)]
    ]
    assert b"proxy" not in b"".join(peers[0].heads)


@both_schemes
@on_a_network
async def test_a_certificate_is_checked_through_a_tunnel(network, tls):
    url, _ = await network.serve(answering(OK), tls=True, name="other.example")
    proxy, tunnels = await network.serve(tunnel, tls)
    assert "certificate is not trusted" in await network.client(url, HTTPS_PROXY=proxy).failure()
    await tunnels[0].ended.wait()


@both_schemes
@on_a_network
async def test_a_plain_request_gives_the_proxy_its_whole_url(network, tls):
    url, _ = await network.serve(silent)
    proxy, peers = await network.serve(answering(OK), tls)
    assert await network.client(url, http_proxy=with_login(proxy)).get() == b"ok"
    assert peers[0].heads[0].startswith(b"POST %b/v1/chat HTTP/1.1\r\n%b" % (url.encode(), LOGIN))


@pytest.mark.parametrize("reply", [b"", b"junk", b"HTTP/1.1 407 No\r\ncontent-length: 2\r\n\r\nno"])
@on_a_network
async def test_a_proxy_that_refuses_is_not_passed_by(network, reply):
    url, peers = await network.serve(answering(OK), tls=True)
    proxy, _ = await network.serve(closing_after(reply))
    client = network.client(url, HTTPS_PROXY=with_login(proxy))
    assert (await client.failure()).endswith("failed: the outbound proxy is down or refused the connection.")
    assert not (peers or client.state.may_be_billed)


# Cancellation and slow peers


@pytest.mark.parametrize("stage", ["handshake", "tunnel", "headers"])
@on_a_network
async def test_a_cancelled_send_closes_its_connection(network, stage):
    async def stall(peer):
        peer.heads.append(await peer.reader.read(1))
        await silent(peer)

    url, peers = await network.serve(stall)
    env = {"HTTPS_PROXY": url} if stage == "tunnel" else {}
    client = network.client(url if stage == "headers" else url.replace("http:", "https:"), **env)
    sending = asyncio.create_task(client.send())
    await until(lambda: peers and peers[0].heads)
    sending.cancel()
    await peers[0].ended.wait()
    assert (sending.cancelled(), client.state.may_be_billed) == (True, stage == "headers")


@both_schemes
@on_a_network
async def test_sends_that_are_cancelled_at_any_step_leave_nothing_open(network, tls):
    client, peers = await network.client_of(answering(OK.replace(HEAD, HEAD + b"connection: close\r\n")), tls)
    for steps in range(30):
        call = asyncio.create_task(client.get())
        for _ in range(steps):
            await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
    assert await client.get() == b"ok"
    await until(lambda: all(peer.ended.is_set() for peer in peers))


@both_schemes
@on_a_network
async def test_a_stream_is_pushed_without_its_task_until_that_is_cancelled(network, tls):
    client, peers = await network.client_of(answering(CHUNKED), tls)
    response, seen = await client.send(), []
    pumping = asyncio.create_task(response.pump(lambda chunk: not seen.append((chunk, asyncio.current_task()))))
    await asyncio.sleep(0)
    peers[0].write(b"1\r\na\r\n")
    await until(lambda: seen)
    pumping.cancel()
    peers[0].write(b"1\r\nb\r\n")
    await asyncio.wait([pumping])
    assert (await response.read(), seen) == (b"b", [(b"a", None)])
    response.close()
    await peers[0].ended.wait()


@on_a_network
async def test_an_error_of_the_consumer_reaches_its_task(network):
    client, peers = await network.client_of(answering(CHUNKED))
    response = await client.send()
    peers[0].write(b"1\r\na\r\n")
    with pytest.raises(ValueError, match="invalid literal"):
        await response.pump(int)


@both_schemes
@pytest.mark.parametrize("has_length", [True, False], ids=["length", "ended by closing"])
@on_a_network
async def test_a_slow_reader_holds_the_server_back_and_loses_nothing(network, tls, has_length):
    piece, count, sent = os.urandom(1 << 20), 32, []

    async def flood(peer):
        await peer.request()
        peer.write(HEAD + b"content-length: %d\r\n" % (count << 20) * has_length + b"\r\n")
        for _ in range(count):
            peer.write(piece)
            await peer.writer.drain()
            sent.append(piece)

    client, _ = await network.client_of(flood, tls)
    response, before = await client.send(), -1
    while len(sent) != before:
        before = len(sent)
        await asyncio.sleep(0.1)
    assert len(sent) < count / 2
    assert await read_all(response) == piece * count


@both_schemes
@pytest.mark.parametrize("size", [10, 300_000, 600_000])
@on_a_network
async def test_bytes_that_came_before_a_close_are_read_after_it(network, tls, size):
    client, _ = await network.client_of(closing_after(HEAD + b"\r\n", bytes(size)), tls)
    response = await client.send()
    await asyncio.sleep(0.1)
    assert len(await read_all(response)) == size


def upload(count, taken):
    async def chunks():
        for _ in range(count):
            taken.append(None)
            yield bytes(1 << 20)

    return {"headers": {"content-length": str(count << 20)}, "body": b"", "read_body": chunks}


@both_schemes
@on_a_network
async def test_a_large_upload_arrives_whole_and_its_connection_is_kept(network, tls):
    client, peers = await network.client_of(answering(OK), tls)
    assert [await client.get(**upload(8, [])), await client.get()] == [b"ok"] * 2
    assert list(map(len, peers[0].bodies)) == [8 << 20, 2]


@both_schemes
@on_a_network
async def test_an_upload_waits_for_the_server_and_stops_at_its_early_answer(network, tls):
    async def refuse(peer):
        await peer.head()
        await asyncio.sleep(0.1)
        peer.write(OK.replace(b"200", b"413"))
        await asyncio.Event().wait()

    (client, peers), taken = await network.client_of(refuse, tls), []
    response = await client.send(**upload(200, taken))
    assert (response.status, await read_all(response)) == (413, b"ok")
    await client.get()
    assert len(taken) < 30
    assert len(peers) == 2


@on_a_network
async def test_an_upload_that_cannot_be_read_ends_the_call(network):
    async def chunks():
        yield b"a"
        raise OSError(5, "Input/output error")

    client, _ = await network.client_of(silent)
    assert "Input/output error" in await client.failure(headers={"content-length": "2"}, read_body=chunks)
