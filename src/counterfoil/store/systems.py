"""The systems that SDK records may name. One is retired and never deleted, since old records still name it."""

from typing import NamedTuple

from sqlalchemy import Connection, select

from counterfoil.store.rows import replace_rows
from counterfoil.store.schema import systems


class System(NamedTuple):
    id: str
    workspace_id: int
    name: str
    description: str
    created_us: int
    retired_us: int | None = None


def systems_of(connection: Connection, workspace_id: int) -> list[System]:
    query = select(systems).where(systems.c.workspace_id == workspace_id).order_by(systems.c.created_us)
    return [System(*row) for row in connection.execute(query)]


def keep_system(connection: Connection, system: System) -> None:
    replace_rows(connection, systems, [tuple(system)])
