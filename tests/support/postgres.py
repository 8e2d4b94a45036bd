"""A PostgreSQL server of the tests' own."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

import psycopg

from counterfoil.store.database import open_database
from tests.support.programs import TOOLS, missing


def _programs():
    folders = [TOOLS / "postgres/bin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)]
    if pg_config := shutil.which("pg_config"):
        folders.insert(0, Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip()))
    return next((folder for folder in folders if (folder / "initdb").exists()), None) or missing("no PostgreSQL server")


class Postgres:
    def __init__(self):
        self.programs = _programs()
        self.folder = Path(tempfile.mkdtemp(prefix="counterfoil-pg-"))
        # PostgreSQL will not run as root.
        self.user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
        if self.user:
            os.chown(self.folder, self.user, -1)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.numbers = itertools.count()
        self.run("initdb", "--username=tester", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")

    def run(self, program, *args):
        command = [self.programs / program, "-D", self.folder / "data", *args]
        done = subprocess.run(command, user=self.user, cwd=self.folder, env={}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        settings = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        settings += " -c full_page_writes=off -c wal_level=minimal -c max_wal_senders=0"
        self.run("pg_ctl", "start", "--wait", "-l", self.folder / "log", "-o", settings)
        return self

    def stop(self, mode="fast"):
        self.run("pg_ctl", "stop", "--wait", f"--mode={mode}")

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
