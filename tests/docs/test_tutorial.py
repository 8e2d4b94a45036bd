"""Runs the tutorial's commands in two shells, and compares their output with the page."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from tests.docs.pages import PAGES, ROOT

PAGE = PAGES[ROOT / "docs/tutorial/first-call.md"]
STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
READS_RECORDS = ("counterfoil logs", "counterfoil keys spend")
FINISHED = "(the step has finished)"


def shows(output, sample):
    """Whether the output contains the sample, in which … stands for any text."""
    return re.search(".*".join(map(re.escape, re.split(r"\n?…\n?", sample.strip()))), output, re.DOTALL)


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return str(first.getsockname()[1]), str(second.getsockname()[1])


@contextmanager
def terminal(checkout, home, log):
    """Yields a function that types commands into one shell, and returns their output once it contains `until`."""
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    with log.open("wb") as sink:
        shell = subprocess.Popen(
            ["bash", "-e"], cwd=checkout, env=env, stdin=subprocess.PIPE, stdout=sink, stderr=sink, process_group=0
        )

    def run(commands, until=FINISHED):
        start, deadline = len(log.read_text()), time.monotonic() + 60
        shell.stdin.write(f"{commands}echo '{FINISHED}'\n".encode())
        shell.stdin.flush()
        while not shows(output := log.read_text()[start:], until):
            assert shell.poll() is None and time.monotonic() < deadline, f"{commands}\n{output}"
            time.sleep(0.05)
        return output

    with shell:
        try:
            yield run
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    checkout, home = tmp_path / "checkout", tmp_path / "home"
    checkout.mkdir()
    (checkout / "docs").symlink_to(ROOT / "docs")
    (checkout / ".venv").symlink_to(sys.prefix)
    gateway_port, provider_port = free_ports()
    ports = {"8780": gateway_port, "8781": provider_port}
    page = re.sub("878[01]", lambda found: ports[found[0]], PAGE)
    page = page.replace("counterfoil serve", f"counterfoil serve --port {gateway_port}")
    steps = STEP.findall(page.replace("scripts/install\n", ""))  # the tests' own environment is installed already
    assert sum(bool(sample) for _, sample in steps) == PAGE.count("```text") > 5
    serve = next(place for place, (commands, _) in enumerate(steps) if "counterfoil serve" in commands)

    with terminal(checkout, home, tmp_path / "1.log") as first, terminal(checkout, home, tmp_path / "2.log") as second:
        for commands, _ in steps[:serve]:
            first(commands)
        first(*steps[serve])
        for commands, sample in steps[serve + 1 :]:
            output, deadline = second(commands), time.monotonic() + 20
            # Unlike a reader, the test can ask for a record before the gateway has written it.
            while commands.startswith(READS_RECORDS) and not shows(output, sample) and time.monotonic() < deadline:
                output = second(commands)
            assert shows(output, sample), f"{commands}\n{output}"
