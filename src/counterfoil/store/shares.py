"""What each node has set aside of a cap, beyond the spend that is on record. A node is named as its journal is."""

import socket
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from counterfoil.budget import AccountId
from counterfoil.clock import now_us
from counterfoil.money import MAX_AMOUNT
from counterfoil.store.database import advance
from counterfoil.store.rows import insert_rows
from counterfoil.store.schema import shares


class Claim(NamedTuple):
    account: AccountId
    day: int
    amount: int
    is_waiting: bool  # a call on that node needs more


class Stated(NamedTuple):
    node: str
    host: str
    stated_us: int
    claim: Claim


def lock_shares(connection: Connection) -> None:
    advance(connection, "shares", by=0)


def read_shares(connection: Connection) -> list[Stated]:
    return [
        Stated(node, host, stated_us, Claim(AccountId(account, reset_us), day, amount, is_waiting))
        for node, account, reset_us, day, amount, is_waiting, host, stated_us in connection.execute(select(shares))
    ]


def state_shares(connection: Connection, node: str, claims: Iterable[Claim]) -> None:
    """In place of all that the node had."""
    connection.execute(delete(shares).where(shares.c.node == node))
    ending = socket.gethostname(), now_us()
    rows = [
        (node, *account, day, min(amount, MAX_AMOUNT), is_waiting, *ending)
        for account, day, amount, is_waiting in claims
        if amount or is_waiting
    ]
    insert_rows(connection, shares, rows)
