"""Many calls for little work: an HTTP client takes longer over each than the gateway does."""

import re
import socket
import threading
import time

_STATUS = re.compile(rb"HTTP/1\.1 (\d{3}) ")
_OVERLAP = len("HTTP/1.1 200 ") - 1


def flood(gateway, requests):
    """Sends them down one connection without waiting, and gives the status of every answer."""
    statuses, text = [], b""
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as connection:
        threading.Thread(target=connection.sendall, args=(b"".join(requests),)).start()
        while len(statuses) < len(requests):
            piece = connection.recv(1 << 20)
            assert piece, f"the gateway hung up after {len(statuses)} answers"
            text = text[-_OVERLAP:] + piece
            statuses += map(int, _STATUS.findall(text))
            time.sleep(0.005)  # so that answers gather, and each does not wake this process
    return statuses


def on_the_wire(gateway, path, body):
    """The bytes that `gateway.http` would post."""
    request = gateway.http.build_request("POST", path, json=body)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    return f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + request.content
