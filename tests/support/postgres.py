"""A PostgreSQL server of the tests' own."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import psutil
import psycopg

from counterfoil.store.database import open_database
from tests.support.gateway import eventually
from tests.support.programs import TOOLS, missing


def _programs():
    folders = [TOOLS / "postgres/bin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)]
    if pg_config := shutil.which("pg_config"):
        folders.insert(0, Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip()))
    return next((folder for folder in folders if (folder / "initdb").exists()), None) or missing("no PostgreSQL server")


def _signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    def __init__(self):
        self.programs = _programs()
        self.folder = Path(tempfile.mkdtemp(prefix="counterfoil-pg-"))
        # PostgreSQL will not run as root.
        self.user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
        if self.user:
            os.chown(self.folder, self.user, -1)
        self.port = _free_port()
        self.numbers = itertools.count()
        self.run("initdb", "--username=tester", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")

    def run(self, program, *args):
        command = [self.programs / program, "-D", self.folder / "data", *args]
        done = subprocess.run(command, user=self.user, cwd=self.folder, env={}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        settings = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        settings += " -c full_page_writes=off -c wal_level=minimal -c max_wal_senders=0"
        settings += " -c autovacuum=off"  # it would visit the database of every past test once a minute
        self.run("pg_ctl", "start", "--wait", "-l", self.folder / "log", "-o", settings)
        return self

    def stop(self, mode="fast"):
        self.run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    @contextmanager
    def frozen(self):
        """Stops every process of this server, as a paused machine would. Its sockets stay open."""
        main = psutil.Process(int((self.folder / "data/postmaster.pid").read_text().split()[0]))
        main.send_signal(signal.SIGSTOP)
        processes = [main, *main.children()]
        try:
            _signal_all(processes, signal.SIGSTOP)
            yield
        finally:
            _signal_all(processes, signal.SIGCONT)

    def url(self, database):
        return f"postgresql://tester@127.0.0.1:{self.port}/{database}"

    def new_database(self, migrated=False):
        """Empty, or a copy of one that has the schema, which is quicker than migrating."""
        template, name = self._migrated if migrated else "template1", f"test_{next(self.numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    @cached_property
    def _migrated(self):
        url = self.new_database()
        open_database(self.folder, url, create=True).close()
        return url.rpartition("/")[2]

    __enter__ = start

    def __exit__(self, *exception):
        self.stop("immediate")  # nothing need be saved
        shutil.rmtree(self.folder)


@contextmanager
def pgbouncer(postgres):
    """Yields the URL of a new database behind PgBouncer, in transaction mode and without prepared statements.

    It takes its server connections in turn, so whatever relies on a session's state soon fails.
    """
    program = Path(shutil.which("pgbouncer") or TOOLS / "pgbouncer/usr/sbin/pgbouncer")
    if not program.exists():
        missing("no PgBouncer: run scripts/install-test-tools")
    env = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, program.parents[1].glob("lib/*-gnu")))}
    port, direct_url = _free_port(), postgres.new_database()
    with tempfile.TemporaryDirectory(prefix="counterfoil-pgbouncer-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "pgbouncer.ini").write_text(f"""
[databases]
* = host=127.0.0.1 port={postgres.port} user=tester
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_round_robin = 1
""")
        version = subprocess.run([program, "--version"], env=env, capture_output=True, text=True).stdout.split()[1]
        if tuple(map(int, version.split(".")[:2])) >= (1, 21):
            with (folder / "pgbouncer.ini").open("a") as settings:
                settings.write("max_prepared_statements = 0\n")
        user = ["--user", "nobody"] if postgres.user else []
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen([program, *user, folder / "pgbouncer.ini"], env=env, stderr=log) as process,
        ):
            try:
                eventually(lambda: "process up" in (folder / "log").read_text() or process.poll() is not None)
                assert process.poll() is None, (folder / "log").read_text()
                yield direct_url.replace(f":{postgres.port}/", f":{port}/")
            finally:
                process.kill()
