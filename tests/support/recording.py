"""Runs `counterfoil record` and `replay` around small programs."""

import json
import sys
from pathlib import Path

from tests.support.gateway import Gateway, config_for

# Makes the calls that stdin lists, and prints each reply's status and body. A list among them goes in parallel.
CALLER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("caller.py"))]


class Studio(Gateway):
    """An install whose server never starts."""

    def __init__(self, folder, provider, extra=""):
        super().__init__(folder, config_for(provider.url, extra))

    def record(self, calls, *options):
        return self._run(["record", "--out", "run.cfr", *options], calls)

    def replay(self, calls, *options, file="run.cfr"):
        return self._run(["replay", file, *options], calls)

    def _run(self, arguments, calls):
        done = self.run(*arguments, "--", *CALLER, stdin=json.dumps(calls))
        assert done.stdout, done.stderr
        done.replies = json.loads(done.stdout)
        done.statuses = [status for status, _ in done.replies]
        return done


def asks(sample, text="Hello", **fields):
    content = {"input": text} if "input" in sample.request else {"messages": [{"role": "user", "content": text}]}
    return {"path": sample.path, "body": sample.request | content | fields}
