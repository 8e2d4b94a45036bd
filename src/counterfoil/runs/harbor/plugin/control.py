"""The messages that a sandboxed process can send to Counterfoil: one byte each, some with a file descriptor."""

import socket

GATEWAY_PORT = 8780
PROXY_PORT = 8781
NETWORK_POLICY = "network-policy.json"  # in Harbor's job directory: the hosts that the task allows just now

LISTENER = b"L"  # connections to this socket are for the gateway
PROXY_LISTENER = b"P"  # connections to this socket are for the proxy
SANDBOX = b"S"  # start a sandbox that takes its commands from this socket
OUT_OF_MEMORY = b"M"
OUT_OF_DISK = b"D"

ERROR_PREFIX = "Harbor gave up: "  # precedes the reason in Harbor's output
READY = b"\0"  # a sandbox's first byte to Harbor. Anything else is an error message from bubblewrap


def send_listener(control: socket.socket, message: bytes = LISTENER, port: int = GATEWAY_PORT) -> None:
    """Send Counterfoil a listening socket. It stays in this network namespace, so the sandbox can connect to it."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        socket.send_fds(control, [message], [listener.fileno()])


def proxy_variables(host: str, *direct: str) -> dict[str, str]:
    """Return the variables that send programs to the proxy on `host`, except for it, loopback and `direct`."""
    url, bypassed = f"http://{host}:{PROXY_PORT}", dict.fromkeys(["localhost", "127.0.0.1", "::1", host, *direct])
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(bypassed)}
    return variables | {name.upper(): value for name, value in variables.items()}
