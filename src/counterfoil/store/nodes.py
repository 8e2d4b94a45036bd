"""The servers that share a PostgreSQL database. A node is named as its journal is."""

import time
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from counterfoil.clock import now_us
from counterfoil.errors import StoreUnavailable
from counterfoil.store.database import Database
from counterfoil.store.schema import nodes
from counterfoil.store.shares import lock_shares, state_shares

_SILENT_US = 5_000_000
_POLL_SECONDS = 0.05
_CATCH_UP_SECONDS = 30


class Node(NamedTuple):
    id: str
    host: str
    pid: int
    url: str
    local_url: str
    seen_us: int
    catch_ups: int  # counts each time that it has written every call which ended before it last said so

    @property
    def is_alive(self) -> bool:
        return self.seen_us > now_us() - _SILENT_US


def read_nodes(connection: Connection) -> list[Node]:
    return [Node(*row) for row in connection.execute(select(nodes).order_by(nodes.c.id))]


def state_node(connection: Connection, node: Node) -> None:
    news = update(nodes).where(nodes.c.id == node.id).values(seen_us=node.seen_us, catch_ups=node.catch_ups)
    if not connection.execute(news).rowcount:
        connection.execute(insert(nodes).values(node._asdict()))


def forget_node(connection: Connection, node_id: str) -> None:
    """With its claims."""
    lock_shares(connection)  # its last statement of them may still be committing
    state_shares(connection, node_id, [])
    connection.execute(delete(nodes).where(nodes.c.id == node_id))


def await_nodes(database: Database, but: str | None = None) -> None:
    """Returns once the living have written every call that has ended. The next catch-up may have begun too early."""

    def catch_ups() -> dict[str, int]:
        with database.read() as connection:
            return {node.id: node.catch_ups for node in read_nodes(connection) if node.is_alive and node.id != but}

    deadline = time.monotonic() + _CATCH_UP_SECONDS
    first = latest = catch_ups()
    while any(latest[node] < first[node] + 2 for node in first.keys() & latest.keys()):
        if time.monotonic() > deadline:
            raise StoreUnavailable("records are still waiting in another node's journal")
        time.sleep(_POLL_SECONDS)
        latest = catch_ups()
