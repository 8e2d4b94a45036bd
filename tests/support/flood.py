"""Many calls for little work: an HTTP client takes longer over each than the gateway does."""

import re
import socket

_STATUS = re.compile(rb"HTTP/1\.1 (\d{3}) ")
_OVERLAP = len("HTTP/1.1 200 ") - 1
_AT_ONCE = 24  # the gateway closes a connection with more than 32 requests waiting


def flood(gateway, requests):
    """Sends them down one connection, many at a time, and gives the status of every answer."""
    statuses, text = [], b""
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as connection:
        for first in range(0, len(requests), _AT_ONCE):
            batch = requests[first : first + _AT_ONCE]
            connection.sendall(b"".join(batch))
            while len(statuses) < first + len(batch):
                piece = connection.recv(1 << 20)
                assert piece, f"the gateway hung up after {len(statuses)} answers"
                text = text[-_OVERLAP:] + piece
                statuses += map(int, _STATUS.findall(text))
    return statuses


def on_the_wire(gateway, path, body):
    """The bytes that `gateway.http` would post."""
    request = gateway.http.build_request("POST", path, json=body)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    return f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + request.content
