import select
import socket
import ssl

import pytest
import trustme

from tests.support.gateway import PROVIDER_KEY, config_for
from tests.support.provider import Provider
from tests.support.samples import CHAT


@pytest.fixture
def secure(tmp_path):
    """A provider behind TLS, whose authority is in `secure.trust`."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with Provider(tls) as provider:
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        provider.trust = {"SSL_CERT_FILE": str(tmp_path / "authority.pem")}
        provider.replies(CHAT.reply)
        yield provider


def tunnel_to(port):
    def script(exchange):
        exchange.close_connection = True
        with socket.create_connection(("127.0.0.1", port)) as far:
            exchange.start_response(200, {})
            other_end = {far: exchange.connection, exchange.connection: far}
            while data := (ready := select.select(list(other_end), [], [])[0][0]).recv(65536):
                other_end[ready].sendall(data)

    return script


def test_an_untrusted_certificate_gives_502_and_names_the_setting(start, secure):
    reply = CHAT.call(start(config_for(secure.url)))
    assert reply.status_code == 502
    assert "SSL_CERT_FILE" in reply.text


@pytest.mark.parametrize(("no_proxy", "tunnels"), [("other.example", 1), ("other.example, 127.0.0.1", 0)])
def test_calls_go_through_the_proxy_unless_exempt(start, provider, secure, no_proxy, tunnels):
    provider.script = tunnel_to(secure.server_port)
    gateway = start(config_for(secure.url), env={"HTTPS_PROXY": provider.origin, "NO_PROXY": no_proxy, **secure.trust})
    assert CHAT.call(gateway).json() == CHAT.reply
    assert [(seen.method, seen.path) for seen in provider.received] == [("CONNECT", secure.origin[8:])] * tunnels
    assert not any(PROVIDER_KEY in str(seen.headers) for seen in provider.received)
