"""Task archives that were uploaded."""

from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, insert, select, update

from counterfoil.clock import now_us
from counterfoil.store.jobs.schema import archives


@dataclass(frozen=True)
class Archive:
    id: str
    member_id: int
    key_id: int
    size: int
    shelf: str
    used_us: int


def find_archive(connection: Connection, archive_id: str) -> Archive | None:
    row = connection.execute(select(archives).where(archives.c.id == archive_id)).first()
    return Archive(*row) if row else None


def save_archive(connection: Connection, archive: Archive) -> None:
    connection.execute(delete(archives).where(archives.c.id == archive.id))
    connection.execute(insert(archives).values(vars(archive)))


def note_use(connection: Connection, archive_id: str) -> None:
    connection.execute(update(archives).where(archives.c.id == archive_id).values(used_us=now_us()))


def bytes_uploaded(connection: Connection, member_id: int) -> int:
    return int(connection.scalar(select(func.sum(archives.c.size)).where(archives.c.member_id == member_id)) or 0)
