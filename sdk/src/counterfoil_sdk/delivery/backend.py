"""Requests to the backend. A redirect is a failure, so the key goes to one address only."""

import base64
import encodings.idna  # noqa: F401 - or a thread would import it, at its first look-up of a host
import http.client
import io
import json
import socket
import ssl
import time
from functools import partial
from typing import Any, cast
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from counterfoil_sdk.errors import BackendError
from counterfoil_sdk.settings import is_loopback

TIMEOUT = 10.0
MAX_REPLY = 1 << 20
MAX_RETRY_AFTER = 3600


class Backend:
    """For one thread. The connection stays open until `close`."""

    def __init__(self, url: str, key: str, timeout: float = TIMEOUT) -> None:
        self._url, self._key, self._timeout = urlsplit(url), key, timeout
        self._connection: http.client.HTTPConnection | None = None
        self._tls: ssl.SSLContext | None = None

    def request(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        """The JSON object of a 2xx reply. Anything else raises BackendError."""
        try:
            reply, content = self._exchange(method, path, body)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.close()
            raise BackendError(self._quote(f"no answer from {self._url.netloc}: {error!r}")) from None
        try:
            answer = json.loads(content)
        except (ValueError, RecursionError):
            answer = None
        if reply.status // 100 == 2 and isinstance(answer, dict):
            return answer
        self.close()
        wait = reply.getheader("retry-after", "")
        seconds = min(float(wait), MAX_RETRY_AFTER) if wait.isdecimal() else 0
        raise BackendError(self._quote(_detail(reply.status, answer, content)), reply.status, seconds)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _exchange(self, method: str, path: str, body: object) -> tuple[http.client.HTTPResponse, bytes]:
        headers = {"Authorization": f"Bearer {self._key}", "User-Agent": "counterfoil-sdk"}
        payload = None
        if body is not None:
            headers["Content-Type"] = "application/json"
            payload = json.dumps(body, separators=(",", ":")).encode()
        connection = self._connection = self._connection or self._new_connection()
        connection.response_class = cast(Any, partial(_reply, time.monotonic() + self._timeout))
        if connection.sock:
            connection.sock.settimeout(self._timeout)
        connection.request(method, self._url.path + path, payload, headers)
        with connection.getresponse() as reply:
            return reply, reply.read(MAX_REPLY)

    def _new_connection(self) -> http.client.HTTPConnection:
        if self._url.scheme == "http":
            return http.client.HTTPConnection(self._url.netloc, timeout=self._timeout)
        self._tls = self._tls or ssl.create_default_context()
        if not (proxy_url := self._proxy()):
            return http.client.HTTPSConnection(self._url.netloc, timeout=self._timeout, context=self._tls)
        proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
        headers = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"} if proxy.username else {}
        connection = http.client.HTTPSConnection(
            proxy.hostname or "", proxy.port or 80, timeout=self._timeout, context=self._tls
        )
        connection.set_tunnel(self._url.netloc, headers=headers)
        return connection

    def _proxy(self) -> str | None:
        direct = is_loopback(self._url.geturl()) or proxy_bypass(self._url.netloc)
        return None if direct else getproxies().get("https")

    def _quote(self, text: str) -> str:
        """The backend's words, made safe for a log and for the spool."""
        return repr(text.replace(self._key, "[key]")[:1000])[1:-1]


def _detail(status: int, answer: object, content: bytes) -> str:
    if status // 100 == 2:
        return "the reply is not a JSON object: check the backend URL"
    if status // 100 == 3:
        return "redirects are not followed: set the backend URL to the final address"
    match answer:
        case {"detail": str(text)} | {"error": {"message": str(text)}}:
            return text
    return content.decode(errors="replace")


class _Hurried(io.RawIOBase):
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
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._sock.settimeout(left)
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


def _reply(deadline: float, sock: socket.socket, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:
    return http.client.HTTPResponse(cast(socket.socket, _Hurried(sock, deadline)), *args, **kwargs)
