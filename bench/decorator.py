"""Measures what our decorator adds to a call with a 4 KB prompt, beside foxy-audit's, in alternating rounds."""

import argparse
import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.request import urlopen

from bench.tools import ROOT

CLIENTS = ("counterfoil-sdk", "foxy-audit")
MODES = ("observe", "block")
FIGURES = {"wall": "Time in the call", "caller": "CPU of the calling thread", "total": "CPU with the sender's"}
PARAGRAPH = (
    "Please summarise the notes from the review on 12 March. The team compared three designs for the billing service, "
    "agreed to keep the existing queue, and asked for 2 more weeks of load tests before version 4.1 is released.\n"
)
PROMPT, ANSWER = (PARAGRAPH * 20)[:4090], PARAGRAPH * 2
WARM_UP = 20


class Receipts(BaseHTTPRequestHandler):
    """Accepts every record. It runs in another process than the client, so its work is not counted."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Backend"

    def do_POST(self) -> None:
        event_ids = [record["event_id"] for record in json.loads(self.rfile.read(int(self.headers["content-length"])))]
        self.reply(202, {"receipts": [{"event_id": each, "status": "accepted"} for each in event_ids]})
        with self.server.arrival:
            self.server.seen.update(event_ids)
            self.server.arrival.notify_all()

    def do_GET(self) -> None:
        if self.path.startswith("/await/"):
            with self.server.arrival:
                arrived = self.server.arrival.wait_for(lambda: len(self.server.seen) >= int(self.path[7:]), 120)
            self.reply(200 if arrived else 504, {})
        else:
            self.reply(200, {"sdk_enforcement": None})

    def reply(self, status: int, answer: object) -> None:
        body = json.dumps(answer).encode()
        self.send_response_only(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Backend(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Receipts)
        self.seen: set[str] = set()
        self.arrival = threading.Condition()


def decorated(name: str, mode: str, url: str) -> Callable[[str], str]:
    spool = str(Path.home() / "spool.sqlite3")
    if name == "foxy-audit":
        from foxy_audit import FoxyClient

        client = FoxyClient(api_key="made-up", endpoint=url, spool_path=spool, desktop_ping=False)
    else:
        from counterfoil_sdk import AuditClient

        client = AuditClient(api_key="made-up", backend_url=url, spool_path=spool, desktop_ping=False)
    return client.audit("hipaa", mode=mode)(lambda prompt: ANSWER)


def measure(name: str, mode: str, url: str, calls: int) -> dict[str, float]:
    """Seconds for each call. The total runs until the backend has every record."""
    ask = decorated(name, mode, url)
    for n in range(WARM_UP):
        ask(f"{n:05} {PROMPT}")
    urlopen(f"{url}/await/{WARM_UP}").close()
    wall, caller, total = time.perf_counter(), time.thread_time(), time.process_time()
    for n in range(WARM_UP, WARM_UP + calls):
        ask(f"{n:05} {PROMPT}")
    spent = {"wall": time.perf_counter() - wall, "caller": time.thread_time() - caller}
    urlopen(f"{url}/await/{WARM_UP + calls}").close()
    return {figure: seconds / calls for figure, seconds in (spent | {"total": time.process_time() - total}).items()}


def in_a_new_process(name: str, mode: str, calls: int, folder: str | None) -> dict[str, float]:
    with Backend() as backend, TemporaryDirectory(prefix="bench-decorator-", dir=folder) as home:
        threading.Thread(target=backend.serve_forever, args=(0.02,), daemon=True).start()
        arguments = (name, mode, f"http://127.0.0.1:{backend.server_port}", calls)
        code = f"import json, bench.decorator; print(json.dumps(bench.decorator.measure{arguments!r}))"
        env = {"HOME": home, "FOXY_SPOOL_PATH": f"{home}/spool.sqlite3", "PYTHONPATH": str(ROOT)}
        env |= dict.fromkeys(("FOXY_COMMITMENT_KEY", "COUNTERFOIL_COMMITMENT_KEY"), "not-the-api-key")
        try:
            return json.loads(subprocess.check_output([sys.executable, "-c", code], env=env, cwd=home))
        finally:
            backend.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/decorator", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=100, help="in each round")
    parser.add_argument("--folder", help="where the spools go; /dev/shm takes the disk out of the comparison")
    options = parser.parse_args()
    print(f"| Mode | Per call, µs | {' | '.join(CLIENTS)} | Ratio (lowest to highest round) |\n|---|---|--:|--:|--:|")
    cheaper = True
    for mode in MODES:
        rounds = [
            {name: in_a_new_process(name, mode, options.calls, options.folder) for name in CLIENTS[:: (-1) ** n]}
            for n in range(options.rounds)
        ]
        for figure, title in FIGURES.items():
            ours, theirs = ([each[name][figure] for each in rounds] for name in CLIENTS)
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            cheaper &= median(ratios) < 1
            spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {mode} | {title} | {1e6 * median(ours):,.0f} | {1e6 * median(theirs):,.0f} | {spread} |")
    print(f"\nTarget, every ratio under 1: {'met' if cheaper else 'missed'}.")


if __name__ == "__main__":
    main()
