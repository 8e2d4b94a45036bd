"""Servers to stand behind the proxy, and a client of plain HTTP."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from tests.support.budgets import unique
from tests.support.people import bearer

HERE = Path(__file__).parent
PLAIN = [sys.executable, "-IS", str(HERE / "plain_server.py")]
TOKEN = "made-up-mcp-token-77c1e0d2"
LOGIN = f"{TOKEN}\nand a second line, 41d9"
VERSION = "io.modelcontextprotocol/protocolVersion"


def stdio(name, command=PLAIN, extra=""):
    return f'[mcp_servers.{name}]\ncommand = {json.dumps(command)}\nenv_from.TOKEN = "MCP_TOKEN"\n{extra}\n'


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def refusal(reply):
    return reply.status_code, reply.json()["error"]["data"]["code"]


def messages(reply):
    return (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data:"))


class Caller:
    """Has a key and a run of its own. It is of the newer generation until it calls `initialize`."""

    def __init__(self, gateway, server, key=None, **limits):
        self.gateway, self.path, self.name = gateway, f"/servers/{server}/mcp", unique("mcp")
        self.key = key or gateway.new_key(self.name, **limits)
        self.headers = bearer(self.key) | {"x-correlation-id": self.name}

    def request(self, method, id=1, progress=None, **params):
        meta = {} if "mcp-session-id" in self.headers or method == "initialize" else {VERSION: "2026-07-28"}
        meta |= {"progressToken": progress} if progress else {}
        return {"jsonrpc": "2.0", "id": id, "method": method, "params": {**params, "_meta": meta}}

    def post(self, message, headers=None):
        return self.gateway.http.post(self.path, json=message, headers=self.headers | (headers or {}))

    def call(self, tool="echo", id=1, headers=None, **arguments):
        return self.post(self.request("tools/call", id, name=tool, arguments=arguments), headers)

    def result(self, tool="echo", **arguments):
        return self.call(tool, unique("id"), **arguments).raise_for_status().json()["result"]

    def initialize(self):
        reply = self.post(self.request("initialize", 0)).raise_for_status()
        self.headers["mcp-session-id"] = reply.headers["mcp-session-id"]
        return self

    def stream(self, message=None):
        return self.gateway.http.stream("POST" if message else "GET", self.path, json=message, headers=self.headers)

    @contextmanager
    def holding(self, **arguments):
        """A call that the server has begun, and answers at `release`. Gives the messages that follow."""
        with self.stream(self.request("tools/call", progress="mine", name="hold", arguments=arguments)) as reply:
            rest = messages(reply)
            assert next(rest)["params"] == {"progressToken": "mine", "progress": 1}
            yield reply, rest

    def rows(self, count, operation=""):
        endpoint = f"/mcp/{self.path.split('/')[2]}/{operation}"
        return self.gateway.rows(count, correlation_id=self.name, endpoint=endpoint)[::-1]


class Scripted(ThreadingHTTPServer):
    """An HTTP server that does as `script` says, and keeps what it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.seen, self.script = f"http://127.0.0.1:{self.server_port}/mcp", [], None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(self)
        self.server.script(self)

    do_POST = do_GET = do_DELETE = handle_any

    def reply(self, body, status=200, kind="application/json", headers=None):
        self.send_response_only(status)
        for name, value in {"content-type": kind, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def events(self, first):
        self.reply(first, kind="text/event-stream")
