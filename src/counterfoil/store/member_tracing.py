"""Each member's own Langfuse, kept among the settings."""

import msgspec
from sqlalchemy import Connection, delete, select

from counterfoil.store.schema import settings
from counterfoil.store.settings import write_layer

_PREFIX = "tracing:"


class MemberTracing(msgspec.Struct, frozen=True):
    host: str
    public_key: str
    sealed_secret_key: bytes
    enabled: bool


def read_tracing(connection: Connection) -> dict[int, MemberTracing]:
    """By member id."""
    rows = connection.execute(
        select(settings.c.section, settings.c.chosen).where(settings.c.section.startswith(_PREFIX))
    )
    return {int(section.removeprefix(_PREFIX)): msgspec.convert(chosen, MemberTracing) for section, chosen in rows}


def write_tracing(connection: Connection, member_id: int, chosen: MemberTracing | None) -> None:
    if chosen is None:
        connection.execute(delete(settings).where(settings.c.section == f"{_PREFIX}{member_id}"))
    else:
        write_layer(connection, f"{_PREFIX}{member_id}", "api", msgspec.to_builtins(chosen))
