"""The public halves of the keys that have signed the ledger, each with the last checkpoint that it signed."""

from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from counterfoil.store.schema import ledger_keys


class SigningKey(NamedTuple):
    id: int
    verifier_key: str
    checkpoint: str


def current_key(connection: Connection) -> SigningKey | None:
    row = connection.execute(select(ledger_keys).order_by(ledger_keys.c.id.desc()).limit(1)).first()
    return SigningKey(*row) if row else None


def add_key(connection: Connection, verifier_key: str, checkpoint: str) -> None:
    connection.execute(insert(ledger_keys).values(verifier_key=verifier_key, checkpoint=checkpoint))


def keep_checkpoint(connection: Connection, verifier_key: str, checkpoint: str) -> None:
    connection.execute(
        update(ledger_keys).where(ledger_keys.c.verifier_key == verifier_key).values(checkpoint=checkpoint)
    )
