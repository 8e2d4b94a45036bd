"""Calls that nodes have been allowed under a rate limit, in lots."""

from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from counterfoil.clock import now_us
from counterfoil.store.database import Database, advance
from counterfoil.store.schema import permits

LOT_SECONDS = 1  # within which a lot must be used
_MINUTE_US = 60_000_000
_LOTS_OF_THE_REST = 8


class Lot(NamedTuple):
    id: int
    calls: int
    wait_seconds: float = 0  # until there are permits again, if it has none


def take_permits(database: Database, rate: str, per_minute: int, wanted: int, unused: Lot) -> Lot:
    """Lots shrink as the limit nears, so that no node sits on the last permits."""
    with database.write() as connection:
        lot_id, now = advance(connection, "permits"), now_us()
        _give_back(connection, rate, unused)
        connection.execute(delete(permits).where(permits.c.expires_us <= now))
        taken = connection.scalar(select(func.sum(permits.c.calls)).where(permits.c.rate == rate))
        if (free := per_minute - int(taken or 0)) <= 0:
            return Lot(lot_id, 0, (_next_permit_us(connection, rate, free) - now) / 1e6)
        calls = max(min(wanted, free // _LOTS_OF_THE_REST), 1)
        expires_us = now + _MINUTE_US + (calls > 1) * LOT_SECONDS * 1_000_000
        connection.execute(insert(permits).values(rate=rate, id=lot_id, calls=calls, expires_us=expires_us))
    return Lot(lot_id, calls)


def give_back_permits(database: Database, rate: str, unused: Lot) -> None:
    with database.write() as connection:
        _give_back(connection, rate, unused)


def _give_back(connection: Connection, rate: str, unused: Lot) -> None:
    if unused.calls:
        lot = update(permits).where(permits.c.rate == rate, permits.c.id == unused.id)
        connection.execute(lot.values(calls=permits.c.calls - unused.calls))


def _next_permit_us(connection: Connection, rate: str, free: int) -> int:
    lots = select(permits.c.calls, permits.c.expires_us).where(permits.c.rate == rate).order_by(permits.c.expires_us)
    for calls, expires_us in connection.execute(lots).all():
        if (free := free + calls) > 0:
            return int(expires_us)
    return now_us()  # another node has just given some back
