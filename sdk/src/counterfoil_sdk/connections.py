"""The HTTP connections and error handling of both clients. It is slow to import, so it is loaded on first use."""

import base64
import encodings.idna  # noqa: F401 - or a thread would import it, at its first look-up of a host
import http.client
import io
import json
import socket
import ssl
import time
from functools import cached_property, partial
from typing import Any, cast
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from counterfoil_sdk.errors import BackendError
from counterfoil_sdk.settings import is_loopback

MAX_RETRY_AFTER = 3600
TIMEOUT = 10.0
MAX_RESPONSE_BYTES = 1 << 20


class Endpoint:
    """A server's URL and its API key. Redirects are not followed, so the key goes to this URL only."""

    def __init__(self, url: str, key: str) -> None:
        self.url, self._key = urlsplit(url), key

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}", "User-Agent": "counterfoil-sdk"}

    def new_connection(self, timeout: float) -> http.client.HTTPConnection:
        if self.url.scheme == "http":
            return http.client.HTTPConnection(self.url.netloc, timeout=timeout)
        if not (proxy_url := self._proxy()):
            return http.client.HTTPSConnection(self.url.netloc, timeout=timeout, context=self._tls)
        proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
        headers = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"} if proxy.username else {}
        connection = http.client.HTTPSConnection(
            proxy.hostname or "", proxy.port or 80, timeout=timeout, context=self._tls
        )
        connection.set_tunnel(self.url.netloc, headers=headers)
        return connection

    def connection_error(self, cause: Exception) -> BackendError:
        return BackendError(self._quote(f"no response from {self.url.netloc}: {cause!r}"))

    def parse(self, response: http.client.HTTPResponse, content: bytes) -> dict[str, Any]:
        """Return the JSON object of a 2xx response, or raise BackendError."""
        body = _parsed(content)
        if response.status // 100 == 2 and isinstance(body, dict):
            return body
        raise self.http_error(response, content)

    def http_error(self, response: http.client.HTTPResponse, content: bytes) -> BackendError:
        body, wait = _parsed(content), response.getheader("retry-after", "")
        seconds = min(float(wait), MAX_RETRY_AFTER) if wait.isdecimal() else 0
        return BackendError(self._quote(_detail(response.status, body, content)), response.status, seconds, _code(body))

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _proxy(self) -> str | None:
        direct = is_loopback(self.url.geturl()) or proxy_bypass(self.url.netloc)
        return None if direct else getproxies().get("https")

    def _quote(self, text: str) -> str:
        """Make the backend's text safe for the log and the spool."""
        return repr(text.replace(self._key, "[key]")[:1000])[1:-1]


def _parsed(content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def _detail(status: int, body: object, content: bytes) -> str:
    if status // 100 == 2:
        return "the response is not a JSON object: check the backend URL"
    if status // 100 == 3:
        return "redirects are not followed: set the backend URL to the final URL"
    match body:
        case {"detail": str(text)} | {"error": {"message": str(text)}}:
            return text
    return content.decode(errors="replace")


def _code(body: object) -> str | None:
    match body:
        case {"error": {"code": str(code)}}:
            return code
    return None


class Backend:
    """The audit client's connection to the backend. Use it from one thread. It stays open until `close`."""

    def __init__(self, url: str, key: str, timeout: float = TIMEOUT) -> None:
        self._endpoint, self._timeout = Endpoint(url, key), timeout
        self._connection: http.client.HTTPConnection | None = None

    def request(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        """Return the JSON object of a 2xx response, or raise BackendError."""
        try:
            return self._endpoint.parse(*self._exchange(method, path, body))
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.close()
            raise self._endpoint.connection_error(error) from None
        except BackendError:
            self.close()
            raise

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _exchange(self, method: str, path: str, body: object) -> tuple[http.client.HTTPResponse, bytes]:
        headers = self._endpoint.headers()
        payload = None
        if body is not None:
            headers["Content-Type"] = "application/json"
            payload = json.dumps(body, separators=(",", ":")).encode()
        connection = self._connection = self._connection or self._endpoint.new_connection(self._timeout)
        connection.response_class = cast(Any, partial(_build_response, time.monotonic() + self._timeout))
        if connection.sock:
            connection.sock.settimeout(self._timeout)
        connection.request(method, self._endpoint.url.path + path, payload, headers)
        with connection.getresponse() as response:
            return response, response.read(MAX_RESPONSE_BYTES)


class _DeadlineReader(io.RawIOBase):
    """A socket's reading side with one deadline, since its own timeout restarts with each byte.

    A timer would need a thread, and Python 3.12.0 to 3.12.2 start none while a program exits.
    """

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self._sock, self._file, self._deadline = sock, sock.makefile("rb", buffering=0), deadline

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if (remaining := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._sock.settimeout(remaining)
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


def _build_response(deadline: float, sock: socket.socket, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:
    return http.client.HTTPResponse(cast(socket.socket, _DeadlineReader(sock, deadline)), *args, **kwargs)
