"""A real `counterfoil serve` process, with an empty home and made-up keys."""

import json
import re
import signal
import socket
import ssl
import time
from pathlib import Path

import httpx2

from tests.support import launcher, sqlite

ADMIN_KEY = "made-up-admin-key-5f1d7c90b2"
PROVIDER_KEY = "made-up-provider-key-8e44a1c3d6"
COMMAND = launcher.COMMAND
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # a client would load the system's, even for plain HTTP


def eventually(check, timeout=20):
    """The first true result of `check`."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {check}"
        time.sleep(pause)
        pause = min(1.25 * pause, 0.1)  # asking takes time from whatever is awaited
    return result


def config_for(provider_url, extra="", bodies=True):
    """Sends every model to one provider, named `mock`. It is asked once, unless `extra` says otherwise.

    With None for `bodies`, the API decides.
    """
    if "[resilience]" not in extra:
        extra += "\n[resilience]\nmax_retries = 0\nbreaker_failures = 0\n"
    pinned = "" if bodies is None else f"log_input_output = {str(bodies).lower()}"
    return f"""
[providers.mock]
base_url = "{provider_url}"
api_key_env = "MOCK_KEY"
stops_at_hang_up = true

[models."*"]
providers = ["mock"]

[logging]
{pinned}

{extra}
"""


class Gateway:
    """Lives in `folder`, and may be stopped and started again. A value of None in `env` unsets the variable.

    With `fresh`, each process is the installed command and no fork (see tests/support/launcher.py), and the
    first one makes its own database.
    """

    command = "serve"

    def __init__(self, folder, config=None, args=(), env=None, fresh=False):
        self.folder, self.fresh = Path(folder), fresh
        self.data_dir = self.folder / "data"
        (self.folder / "home").mkdir(parents=True, exist_ok=True)
        if config is not None:
            (self.folder / "counterfoil.toml").write_text(config)
        self.args = list(args)
        env = {
            "PATH": "/usr/bin:/bin",
            "HOME": str(self.folder / "home"),
            "COUNTERFOIL_DATA_DIR": str(self.data_dir),
            "COUNTERFOIL_ADMIN_KEY": ADMIN_KEY,
            "COUNTERFOIL_GRACE_SECONDS": "3",
            "MOCK_KEY": PROVIDER_KEY,
            **(env or {}),
        }
        self.env = {name: value for name, value in env.items() if value is not None}

    def start(self):
        is_usual = self.command == "serve" and not (self.fresh or self.args or "COUNTERFOIL_DATABASE_URL" in self.env)
        if is_usual and not self.data_dir.exists():
            self.data_dir.mkdir(mode=0o700)
            sqlite.new_database(self.data_dir)
        with (self.folder / "output.log").open("wb") as output:
            args = [self.command, *(() if "--port" in self.args else ("--port", "0")), *self.args]
            self.process = launcher.launch(args, self.folder, self.env, output, self.fresh)
        self.url = eventually(self._address, timeout=60)
        self.port = int(self.url.rpartition(":")[2])
        headers = {"authorization": f"Bearer {ADMIN_KEY}"}
        self.http = httpx2.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=NO_CERTIFICATES
        )
        return self

    def _address(self):
        assert self.process.poll() is None, self.output
        found = re.search(r"listening on (https?://\S+)\n", self.output)
        return found and found[1]

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        status = self.process.wait(60)
        self.http.close()
        return status

    __enter__ = start

    def __exit__(self, *exception):
        self.stop(signal.SIGKILL)

    @property
    def output(self):
        return (self.folder / "output.log").read_text()

    def run(self, *args, env=None, stdin=""):
        """Runs another `counterfoil` command on this install."""
        return launcher.run(args, self.folder, self.env | (env or {}), stdin, self.fresh)

    def send_raw(self, path, request, headers=None):
        """Posts on a socket of its own, for the test to read slowly or not at all."""
        body = json.dumps(request).encode()
        headers = {"host": "test", "x-api-key": ADMIN_KEY, "content-length": len(body), **(headers or {})}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + body)
        return connection

    def new_key(self, name, **fields):
        reply = self.http.post("/api/api-keys", json={"name": name, **fields})
        assert reply.is_success, reply.text
        return reply.json()["key"]

    def set_logging(self, **settings):
        reply = self.http.put("/api/config/server/logging?confirm=true", json=settings)
        assert reply.is_success, reply.text

    def row(self, call):
        """The whole log row of a reply or a request id, once it is written."""
        request_id = call if isinstance(call, str) else call.headers["x-request-id"]

        def fetch():
            reply = self.http.get(f"/api/logs/{request_id}")
            assert reply.status_code in (200, 404), reply.text
            return reply.is_success and reply.json()

        return eventually(fetch)

    def rows(self, count, **filters):
        """The newest matching rows, once there are `count` of them."""

        def fetch():
            page = self.http.get("/api/logs", params={"page_size": 200, **filters}).json()
            return page["total"] >= count and page

        page = eventually(fetch)
        assert page["total"] == count
        return page["items"]
