"""PostgreSQL connections that have a deadline for every statement, and that work through PgBouncer."""

import os
import socket
import threading
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import psycopg
from sqlalchemy import URL, Connection, Engine, create_engine, event

from counterfoil.core.errors import ConfigError

_CONNECT_SECONDS = 5  # also for a free connection of the pool, and for its reply to a ping
_QUERY_SECONDS = 60
_MAX_QUERY_SECONDS = 86_400
_MAINTENANCE_SECONDS = 6 * 3600
_CANCEL_SECONDS = 1


class _TimedConnection(psycopg.Connection[Any]):
    """A connection that closes if a reply is late. A frozen server would never enforce `statement_timeout`."""

    timeout_seconds: float = _CONNECT_SECONDS

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.timeout_seconds)
        except psycopg.errors._WaitTimeout:
            with suppress(psycopg.OperationalError):  # a frozen server cannot cancel either
                self.cancel_safe(timeout=_CANCEL_SECONDS)
            self.pgconn.finish()
            raise psycopg.OperationalError(f"it did not reply within {self.timeout_seconds:g} s") from None

    def interrupt(self) -> None:
        """Make the thread that is waiting for a reply fail at once."""
        with suppress(psycopg.OperationalError, OSError), socket.socket(fileno=os.dup(self.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)  # the errors mean that it is closed already


def postgres_engine(url: URL) -> Engine:
    """Return a connection pool. The URL's `query_timeout` is the deadline of each statement, in seconds."""
    query_seconds, url = _query_seconds(url), url.difference_update_query(["query_timeout"])
    options = {"connect_timeout": _CONNECT_SECONDS, "tcp_user_timeout": 30_000, "client_encoding": "utf8"}
    defaults = {name: value for name, value in options.items() if name not in url.query}
    engine = create_engine(
        url, connect_args=defaults, pool_pre_ping=True, pool_timeout=_CONNECT_SECONDS, hide_parameters=True
    )
    connections: WeakSet[_TimedConnection] = WeakSet()
    lock = threading.Lock()

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: object, _record: object, args: Any, params: Any) -> _TimedConnection:
        connection = _TimedConnection.connect(*args, **params | {"autocommit": True})
        with lock:
            connections.add(connection)
        connection.timeout_seconds = query_seconds
        # A pooler announces a process id of its own. It may run each transaction on another server connection, which
        # would not know the statements prepared on the last.
        if connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,):
            connection.prepare_threshold = None
        connection.autocommit = False
        return connection

    @event.listens_for(engine, "checkout")  # which comes after the ping
    def expect_queries(connection: _TimedConnection, *_: object) -> None:
        connection.timeout_seconds = query_seconds

    @event.listens_for(engine, "checkin")
    def expect_a_ping(connection: _TimedConnection | None, _: object) -> None:
        if connection is not None:
            connection.timeout_seconds = min(_CONNECT_SECONDS, query_seconds)

    @event.listens_for(engine, "engine_disposed")
    def interrupt_all(_: Engine) -> None:
        """End the statements that are still running, or their threads would keep the process from exiting."""
        with lock:
            for connection in connections:
                connection.interrupt()

    return engine


def extend_deadline(connection: Connection) -> None:
    """Let statements take hours, until the connection goes back to the pool."""
    timed = connection.connection.driver_connection
    assert isinstance(timed, _TimedConnection)
    timed.timeout_seconds = max(timed.timeout_seconds, _MAINTENANCE_SECONDS)


def _query_seconds(url: URL) -> int:
    given = str(url.query.get("query_timeout", _QUERY_SECONDS))
    if not (given.isdecimal() and 0 < float(given) <= _MAX_QUERY_SECONDS):
        raise ConfigError(f"--database-url: query_timeout must be a whole number of seconds, 1 to {_MAX_QUERY_SECONDS}")
    return int(given)
