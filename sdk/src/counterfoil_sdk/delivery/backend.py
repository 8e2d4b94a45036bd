"""The audit client's requests to the backend."""

import http.client
import io
import json
import socket
import time
from functools import partial
from typing import Any, cast

from counterfoil_sdk.connections import Endpoint
from counterfoil_sdk.errors import BackendError

TIMEOUT = 10.0
MAX_REPLY = 1 << 20


class Backend:
    """For one thread. The connection stays open until `close`."""

    def __init__(self, url: str, key: str, timeout: float = TIMEOUT) -> None:
        self._endpoint, self._timeout = Endpoint(url, key), timeout
        self._connection: http.client.HTTPConnection | None = None

    def request(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        """The JSON object of a 2xx reply. Anything else raises BackendError."""
        try:
            return self._endpoint.answer(*self._exchange(method, path, body))
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.close()
            raise self._endpoint.silence(error) from None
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
        connection.response_class = cast(Any, partial(_reply, time.monotonic() + self._timeout))
        if connection.sock:
            connection.sock.settimeout(self._timeout)
        connection.request(method, self._endpoint.url.path + path, payload, headers)
        with connection.getresponse() as reply:
            return reply, reply.read(MAX_REPLY)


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
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._sock.settimeout(left)
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


def _reply(deadline: float, sock: socket.socket, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:
    return http.client.HTTPResponse(cast(socket.socket, _DeadlineReader(sock, deadline)), *args, **kwargs)
