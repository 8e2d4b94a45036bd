"""The HTTP proxy through which a sandbox reaches the hosts that both the operator and the task allow."""

import asyncio
import json
import re
import socket
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import IPv4Network
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

from counterfoil.core.clock import now_us
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.plugin.control import NETWORK_POLICY
from counterfoil.runs.harbor.plugin.relay import Stream
from counterfoil.upstream.ssrf import PrivateAddress, SsrfGuard

LOG = "network.log"
SETTING = "allow_hosts under [runs.sandbox]"

Verdict = Literal["allowed", "not allowed by the task", "not in allow_hosts", "a private address", "unreachable"]

_DEFAULT_PORTS = (80, 443)
_CONNECT_SECONDS = 20
_MAX_LOGGED = 10_000
_HOST = r"(?P<host>[\w.-]{1,253})"
_TUNNEL = re.compile(rf"CONNECT {_HOST}:(?P<port>\d{{1,5}}) HTTP/1\.[01]", re.ASCII)
_REQUEST = re.compile(
    rf"(?P<method>[A-Z]+) http://{_HOST}(?::(?P<port>\d{{1,5}}))?(?P<path>/\S*)? (?P<version>HTTP/1\.[01])", re.ASCII
)
_REPLACED_HEADERS = ("host:", "connection:", "proxy-")


class Attempt(NamedTuple):
    """One connection that a sandbox asked for."""

    at_us: int
    target: str  # host:port
    verdict: Verdict


def check_task_hosts(hosts: Iterable[str], allow_hosts: Sequence[str]) -> None:
    """Raise RunError if a task lists hosts that the operator does not allow."""
    patterns = [entry.partition(":")[0] for entry in allow_hosts]
    if missing := [host for host in hosts if not any(_covers(pattern, host) for pattern in patterns)]:
        raise RunError(
            "NetworkNotAllowedError",
            f"The task needs to reach {', '.join(missing[:20])}, which a sandbox here may not. "
            f"The operator can list hosts in {SETTING}.",
        )


def _covers(pattern: str, host: str) -> bool:
    """Return whether a name, a wildcard or a network includes `host`, which may be any of those too."""
    with suppress(ValueError):  # one of them is a name
        return IPv4Network(host).subnet_of(IPv4Network(pattern))
    return fnmatchcase(host.lower().rstrip("."), pattern.lower().rstrip("."))


class Proxy:
    """Decides each of one trial's connections, and remembers the latest. `directory` is Harbor's job directory."""

    def __init__(self, allow_hosts: Sequence[str], directory: Path) -> None:
        self._allow_hosts, self._directory = allow_hosts, directory
        self.attempts: deque[Attempt] = deque(maxlen=_MAX_LOGGED)

    async def connect(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> Stream:
        """Read a proxy request and open its connection. After a refusal, raise OSError."""
        try:
            line, *headers = (await requests.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            line, headers = "", []
        request = _TUNNEL.fullmatch(line) or _REQUEST.fullmatch(line)
        if not request or (port := int(request["port"] or 80)) > 65535:
            _refuse(client, "400 Bad Request", "This proxy takes CONNECT and http:// requests, for names and IPv4.")
        target, opened = f"{request['host']}:{port}", await self._open(request["host"], port)
        self.attempts.append(Attempt(now_us(), target, opened if isinstance(opened, str) else "allowed"))
        if isinstance(opened, str):
            _refuse(client, "502 Bad Gateway" if opened == "unreachable" else "403 Forbidden", f"{target} is {opened}.")
        if request.re is _TUNNEL:
            client.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            # The connection ends with this request, because the next one could be for another host.
            lines = [f"{request['method']} {request['path'] or '/'} {request['version']}", "Connection: close"]
            lines += [f"Host: {target.removesuffix(':80')}"]
            lines += [header for header in headers if not header.lower().startswith(_REPLACED_HEADERS)]
            opened[1].write("\r\n".join([*lines, "", ""]).encode("latin-1"))
        return opened

    def close(self) -> None:
        """Write the trial's log of connections, if it asked for any."""
        (self._directory / NETWORK_POLICY).unlink(missing_ok=True)
        if counts := Counter(f"{attempt.target} {attempt.verdict}" for attempt in self.attempts):
            (self._directory / LOG).write_text("".join(f"{count} {what}\n" for what, count in counts.items()))

    async def _open(self, host: str, port: int) -> Stream | Verdict:
        if not any(_covers(pattern, host) for pattern in self._task_hosts()):
            return "not allowed by the task"
        entries = (entry.partition(":") for entry in self._allow_hosts)
        patterns = [pattern for pattern, _, own in entries if port in ([int(own)] if own else _DEFAULT_PORTS)]
        # Only an allowed name is looked up, or look-ups could carry data out.
        if not (matching := [pattern for pattern in patterns if _covers(pattern, host)]):
            return "not in allow_hosts"
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
                addresses = [str(each[4][0]) for each in found]
                SsrfGuard(matching).check(host, addresses)
                for address in addresses:
                    with suppress(OSError):  # the next address may work
                        return await asyncio.open_connection(address, port)
        except PrivateAddress:
            return "a private address"
        except (OSError, UnicodeError):
            return "unreachable"
        return "unreachable"

    def _task_hosts(self) -> list[str]:
        """Return what the task allows in its current phase, as Harbor last wrote it."""
        path = self._directory / NETWORK_POLICY
        return list(json.loads(path.read_text())) if path.exists() else []


def _refuse(client: asyncio.StreamWriter, status: str, reason: str) -> NoReturn:
    body = f"Counterfoil's sandbox: {reason}\n"
    client.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode())
    raise ConnectionRefusedError(reason)
