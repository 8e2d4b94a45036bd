"""The messages that a sandboxed process can send to Counterfoil: one byte each, some with a file descriptor."""

import socket

GATEWAY_PORT = 8780

LISTENER = b"L"  # connections to this socket are for the gateway
SANDBOX = b"S"  # start a sandbox that takes its commands from this socket
OUT_OF_MEMORY = b"M"
OUT_OF_DISK = b"D"

ERROR_PREFIX = "Harbor gave up: "  # precedes the reason in Harbor's output
READY = b"\0"  # a sandbox's first byte to Harbor. Anything else is an error message from bubblewrap


def send_listener(control: socket.socket) -> None:
    """Send Counterfoil a listening socket. It stays in this network namespace, so the sandbox can connect to it."""
    with socket.create_server(("127.0.0.1", GATEWAY_PORT)) as listener:
        socket.send_fds(control, [LISTENER], [listener.fileno()])
