"""The program of scripts/make-fixtures: has the product of one checkout write every stored format."""

import json
import lzma
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.compatibility import history, stored
from tests.compatibility.stored import answer, pack, printed
from tests.support import launcher, runs
from tests.support.gateway import Gateway, eventually
from tests.support.harbor import harbor_env, write_task
from tests.support.postgres import Postgres
from tests.support.programs import TOOLS
from tests.support.provider import Provider
from tests.support.recording import CALLER, asks
from tests.support.samples import CHAT, CONVERSATIONS, EMBEDDINGS
from tests.support.sidecar import Sidecar

# Audit rows hold the host's name under a hash, so it could not be taken out afterwards.
SITE_CUSTOMIZE = 'import socket\nsocket.gethostname = lambda: "fixture-host"\n'
SDK_PROGRAM = """
import json
from counterfoil_sdk import AuditClient

client = AuditClient()
calls = [("Summarise the visit.", "default"), ("The SSN is 123-45-6789.", "hipaa"), ("Grüße aus 東京", "default")]
print(json.dumps([
    {"prompt": prompt, "policy_tag": tag, "event_id": client.log_interaction(prompt, "Done.", policy=tag)["event_id"]}
    for prompt, tag in calls
]))
"""


class Maker:
    def __init__(self, checkout, work, provider):
        self.checkout, self.work, self.provider = checkout, work, provider
        self.out = work / "out"
        self.out.mkdir()
        (work / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        self.env = {"PYTHONPATH": str(work), "PYTHONDONTWRITEBYTECODE": "1"}
        self.config = history.CONFIG.replace(stored.PROVIDER_ORIGIN, provider.origin)

    def install(self, name, env=None, config=None):
        return Gateway(self.work / name, config or self.config, env=self.env | (env or {}), fresh=True)

    def pack(self, name, install, names, **expected):
        pack(self.out / f"{name}.tar.xz", install.folder, names, expected)

    def fill(self, name, env=None):
        """Give a new installation its history, and stop it. Return it, and what tests expect of it."""
        runs_jobs = self.config.replace("serve_runs_jobs = false", "")
        harbor = harbor_env() | {"COUNTERFOIL_HARBOR": str(self.checkout / "harbor")}
        with serving(self.install(name, harbor | (env or {}), runs_jobs)) as gateway, Provider() as store:
            keys = history.add_accounts(gateway)
            history.make_calls(gateway, keys)
            history.add_sdk_records(gateway)
            store.replies(runs.packed(write_task(gateway.folder / "task")))
            job = runs.submit(gateway, f"{store.origin}/task.tar.gz", runs.ORACLE, runs.NOP)
            assert runs.ended(gateway, job)["status"] == "succeeded", runs.status(gateway, job)
        with serving(self.install(name, env)) as gateway:
            expected = {"config": history.CONFIG, "keys": keys, "job": job, "queued_job": history.queue_job(gateway)}
            expected |= {"answers": history.everything(gateway), "langfuse": history.LANGFUSE}
            (gateway.folder / "ledger.key").write_text(answer(gateway, "/api/ledger/key"))
            (gateway.folder / "checkpoint.txt").write_text(answer(gateway, "/api/ledger/checkpoint"))
        return gateway, expected

    def sqlite(self):
        install, expected = self.fill("sqlite")
        self.pack("sqlite", install, ["data", "ledger.key", "checkpoint.txt"], **expected)
        for name in ("crashed", "drained", "exported"):
            shutil.copytree(install.folder, self.work / name)
        succeed(install, "backup", "install.backup")
        shutil.copy(install.data_dir / "secret", install.folder)
        self.pack("backup", install, ["install.backup", "secret", "ledger.key", "checkpoint.txt"], **expected)
        self.journal(expected["keys"]["app"])
        self.evidence(expected["job"])

    def postgresql(self):
        with Postgres() as server:
            url = server.new_database()
            install, expected = self.fill("postgresql", {"COUNTERFOIL_DATABASE_URL": url})
            command = [server.programs / "pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
            dump = subprocess.run(command, env={}, check=True, capture_output=True).stdout.decode()
        # Without psql's own commands, and a setting that PostgreSQL 15 lacks, any driver and version can load it.
        dump = re.sub(r"^(\\(un)?restrict |SET transaction_timeout |-- Dumped ).*\n", "", dump, flags=re.MULTILINE)
        (install.folder / "dump.sql").write_text(dump)
        self.pack("postgresql", install, ["dump.sql", "data", "ledger.key", "checkpoint.txt"], **expected)

    def journal(self, key):
        """Crash a server whose database is locked, with one call still open. The journal fits the SQLite fixture."""
        crashed, drained = self.install("crashed"), self.install("drained")
        with crashed, closing(sqlite3.connect(crashed.data_dir / "counterfoil.db", timeout=60)) as database:
            database.execute("BEGIN IMMEDIATE")
            history.converse(crashed, None, "crashed-run")
            request = CHAT.request | {"messages": history.user_says("Hang"), "max_tokens": 50}
            with crashed.send_raw(CHAT.path, request, {"x-api-key": key, "x-correlation-id": "crashed-run"}):
                eventually(lambda: b"Hang" in self.provider.received[-1].body)
                crashed.stop(signal.SIGKILL)
        shutil.copytree(crashed.data_dir / "journal", drained.data_dir / "journal", dirs_exist_ok=True)
        with serving(drained):
            rows = [drained.row(row["request_id"]) for row in drained.rows(7, correlation_id="crashed-run")]
            for row in rows:
                del row["id"], row["server_hostname"]  # these depend on the start that drains the journal
            self.pack("journal", crashed, ["data/journal"], rows=rows, answers=history.totals(drained))

    def evidence(self, job):
        install = self.install("exported")
        options = ["--bodies", "--checkpoint", "checkpoint.txt"]
        succeed(install, "export", "--out", "whole.bundle", *options)
        succeed(install, "export", "--out", "run.bundle", "--run", history.RUN, *options)
        succeed(install, "export", "--out", "exported.cfr", "--run", history.RUN)
        with serving(install):
            size = (install.folder / "checkpoint.txt").read_text().splitlines()[1]
            for kind in ("json", "csv"):
                export = install.http.get(f"/v1/logs/export?format={kind}&kept_size={size}").raise_for_status()
                (install.folder / f"sdk-export.{kind}").write_bytes(export.content)
            runs.downloaded(install, job, install.folder).rename(install.folder / "job")
        signed = ["whole.bundle", "run.bundle", "sdk-export.json", "job"]
        self.pack("evidence", install, [*signed, "sdk-export.csv", "ledger.key", "checkpoint.txt"], signed=signed)

    def recordings(self):
        install = self.install("exported")
        conversations = [asks(sample, stream=stream) for sample in CONVERSATIONS for stream in (False, True)]
        calls = [*conversations, asks(CHAT, history.LONG_TEXT), asks(CHAT, "Fail"), asks(EMBEDDINGS)]
        printed(install, "record", "--budget", "2", "--out", "recorded.cfr", "--", *CALLER, stdin=json.dumps(calls))
        files = {"recorded.cfr": calls, "exported.cfr": conversations}
        self.pack("recordings", install, files, **{name: reading(install, name, each) for name, each in files.items()})

    def sidecar(self):
        env = {"EVALUATION_RUN_ID": history.RUN, "MAX_COST_USD": "2"}
        sidecar = Sidecar(self.work / "sidecar", self.provider, **self.env, **env)
        requests = [
            {"model": "vendor/billed", "messages": history.user_says(history.LONG_TEXT)},
            {"model": "gpt-4o-mini", "messages": history.user_says("Hello"), "stream": True},
            {"model": "gpt-4o-mini", "messages": history.user_says("Fail")},
        ]
        with serving(sidecar):
            assert [sidecar.chat(**request).status_code for request in requests] == [200, 200, 503]
            sidecar.http.post("/api/v1/embeddings", json=EMBEDDINGS.request).raise_for_status()
            usage = answer(sidecar, "/api/v1/usage")
        calls = [{"path": CHAT.path, "body": request} for request in requests]
        self.pack("sidecar", sidecar, ["data"], env=env, usage=usage, data=reading(sidecar, "data", calls))

    def spool(self):
        install = self.install("sdk")
        env = {
            "COUNTERFOIL_API_KEY": install.env["COUNTERFOIL_ADMIN_KEY"],
            "COUNTERFOIL_BACKEND_URL": stored.FIXED_URL,
            "COUNTERFOIL_SPOOL_PATH": "spool/spool.sqlite3",
            "COUNTERFOIL_SALT_SIDECAR": "spool/salts",
            "COUNTERFOIL_DESKTOP_PING": "off",
        }
        with Unavailable():
            options = {"cwd": install.folder, "env": install.env | env | {"COUNTERFOIL_EXIT_TIMEOUT": "0"}}
            records = subprocess.check_output([self.checkout / ".venv/bin/python", "-c", SDK_PROGRAM], **options)
        self.pack("spool", install, ["spool"], env=env, records=json.loads(records))


class Unavailable(stored.OnFixedPort, Provider):
    def reset(self):
        super().reset()
        self.replies({}, status=503)


@contextmanager
def serving(gateway):
    """Run a server, and stop it cleanly."""
    with gateway:
        yield gateway
        assert gateway.stop() == 0, gateway.output


def succeed(install, *args):
    done = install.run(*args)
    assert done.returncode == 0, done.stdout + done.stderr


def reading(install, path, calls):
    """Return what the commands say about a recording or a sidecar's directory, and what a replay of `calls` gets."""
    listing = ["logs", path, "--json"]
    rows = printed(install, *listing)
    commands = [listing, ["usage", path, "--json"], *([*listing, row["request_id"]] for row in rows)]
    return {
        "commands": [{"args": args, "output": printed(install, *args)} for args in commands],
        "calls": calls,
        "replies": printed(install, "replay", path, "--", *CALLER, stdin=json.dumps(calls)),
    }


def refuse_traces_of_this_machine(folder):
    traces = [Path.home(), TOOLS.parent, TOOLS.resolve().parent]
    pattern = "|".join([*(re.escape(f"{path}/") for path in traces), f"[\"']{re.escape(socket.gethostname())}[\"']"])
    for archive in folder.iterdir():
        if found := re.search(f".{{,80}}({pattern}).{{,80}}".encode(), lzma.decompress(archive.read_bytes())):
            sys.exit(f"{archive.name} names this machine: {found[0]}")


def main(checkout, target):
    launcher.COMMAND = str(checkout / ".venv/bin/counterfoil")
    with tempfile.TemporaryDirectory(prefix="fixtures-", dir="/tmp") as work, Provider() as provider:
        provider.script = history.provider_script
        maker = Maker(checkout, Path(work), provider)
        for make in (maker.sqlite, maker.recordings, maker.sidecar, maker.spool, maker.postgresql):
            make()
        refuse_traces_of_this_machine(maker.out)
        shutil.copytree(maker.out, target, dirs_exist_ok=True)
    print(f"Wrote {target}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
