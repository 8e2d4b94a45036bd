"""API keys. Only their hashes are kept."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select, update

from counterfoil.store.database import advance
from counterfoil.store.schema import api_keys, members


@dataclass(frozen=True, slots=True)
class Key:
    id: int
    member_id: int
    name: str
    key_hash: str
    key_hint: str
    is_admin: bool
    created_us: int
    revoked_us: int | None
    member_name: str
    workspace_id: int


def all_keys(connection: Connection) -> list[Key]:
    query = select(api_keys, members.c.name.label("member_name"), members.c.workspace_id).join(members)
    return [Key(**row) for row in connection.execute(query.order_by(api_keys.c.id)).mappings()]


def add_key(connection: Connection, name: str, key_hash: str, key_hint: str, *, is_admin: bool) -> None:
    advance(connection, "access")
    connection.execute(
        insert(api_keys).values(
            member_id=select(members.c.id).order_by(members.c.id).limit(1).scalar_subquery(),
            name=name,
            key_hash=key_hash,
            key_hint=key_hint,
            is_admin=is_admin,
            created_us=time.time_ns() // 1000,
        )
    )


def revoke_key(connection: Connection, key_id: int) -> None:
    advance(connection, "access")
    connection.execute(update(api_keys).where(api_keys.c.id == key_id).values(revoked_us=time.time_ns() // 1000))
