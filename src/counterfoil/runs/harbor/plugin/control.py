"""What a jailed process may tell Counterfoil: one byte at a time over a socket, some with a descriptor."""

import socket

GATEWAY_PORT = 8780

LISTENER = b"L"  # connections to this socket are for the gateway
SANDBOX = b"S"  # start a sandbox that takes its commands from this socket
OUT_OF_MEMORY = b"M"
OUT_OF_DISK = b"D"

COMPLAINT = "Harbor gave up: "  # in its output, before the reason
READY = b"\0"  # a sandbox's first word to Harbor. Anything else is bubblewrap saying why there is none


def hand_out_listener(control: socket.socket) -> None:
    """A socket stays in the network where it was made, so whoever holds this one is reached from in here."""
    with socket.create_server(("127.0.0.1", GATEWAY_PORT)) as listener:
        socket.send_fds(control, [LISTENER], [listener.fileno()])
