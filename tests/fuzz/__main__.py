"""Runs schemathesis against a throwaway server. scripts/fuzz-api starts this, in a network of only loopback."""

import json
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.fuzz.stock import stock
from tests.support.gateway import ADMIN_KEY, Gateway, config_for
from tests.support.postgres import Postgres
from tests.support.provider import Provider

AWKWARD = ["", " ", "\0", "a\0b", "\n", "%", "'", "\\", "../x", "\u202e", "\uff11", "NaN", "1e999"]
SERVER = """
[runs]
serve_runs_jobs = false

[security]
allow_key_reveal = true
max_bad_keys = 1000000
max_bad_logins = 1000000
"""
FUZZER = f"""
hooks = "{Path(__file__).with_name("hooks.py")}"
headers = {{ x-api-key = "{ADMIN_KEY}" }}
suppress-health-check = ["all"]
continue-on-failure = true
max-redirects = 0
max-stream-events = 1  # no job runs, so no stream of events would end
warnings = false
dictionaries.awkward.values = {json.dumps(AWKWARD)}
generation.dictionaries.string = {{ dictionary = "awkward", probability = 0.1 }}
generation.max-examples = 50
generation.database = "none"
generation.with-security-parameters = false
"""


def fuzzer_settings(known):
    """Most cases name something that exists, or few would get past a 404."""
    tables = (
        f"dictionaries.{place.replace('.', '-')}.values = {json.dumps(values)}\n"
        f'parameters."{place}" = {{ dictionary = "{place.replace(".", "-")}", probability = 0.7 }}\n'
        for place, values in known.items()
    )
    return FUZZER + "".join(tables)


def fuzz(program, options, database_url=None):
    """Whether all went well."""
    args, env = ["--log-format", "json", "--log-level", "info"], {"COUNTERFOIL_DATABASE_URL": database_url}
    with (
        tempfile.TemporaryDirectory() as folder,
        Provider() as provider,
        Gateway(folder, config_for(provider.url, SERVER, bodies=None), args, env, fresh=True) as gateway,
    ):
        Path(folder, "schemathesis.toml").write_text(fuzzer_settings(stock(gateway, provider)))
        command = [program, "run", f"{gateway.url}/openapi.json", "--checks", "not_a_server_error", *options]
        status = subprocess.run(command, cwd=folder, env={"HOME": gateway.env["HOME"]}).returncode
        gateway.http.get("/api/auth/me").raise_for_status()  # else it was locked out, and tested nothing
        verdict = gateway.run("verify")
        print(verdict.stdout.partition("\n")[0] or verdict.stderr)
        return report(gateway.output) and status == verdict.returncode == 0


def report(output):
    """The server's own log also has the faults that came after the head of a reply."""
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    requests = [(f"{line['method']} {line['route']}", line["status"] or 0) for line in lines if "route" in line]
    print("Replies:", dict(sorted(Counter(status for _, status in requests).items())))
    refused = {route for route, status in requests if status not in (404, 405)}
    print("Never successful:", *sorted(refused - {route for route, status in requests if status < 300}), sep="\n  ")
    faults = Counter(line["message"] for line in lines if line["level"].lower() == "error")
    faults.update(f"{route}: {status}" for route, status in requests if status >= 500)
    for fault, count in faults.items():
        print(f"{count} times: {fault}")
    return not faults


def main(program, *options):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The server would look up made-up hosts. Use scripts/fuzz-api, which takes the network away.")
    print("On SQLite")
    on_sqlite = fuzz(program, options)
    print("On PostgreSQL")
    with Postgres() as postgres:
        on_postgres = fuzz(program, options, postgres.new_database())
    sys.exit(not (on_sqlite and on_postgres))


main(*sys.argv[1:])
