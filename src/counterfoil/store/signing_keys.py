"""The public halves of the keys that have signed the ledger, each with the last checkpoint that it signed."""

from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from counterfoil.ledger.checkpoint import Checkpoint, VerifierKey
from counterfoil.ledger.errors import Tampered, Uncheckable
from counterfoil.store.schema import ledger_keys


class SigningKey(NamedTuple):
    id: int
    verifier_key: str
    checkpoint: str

    def checked(self) -> tuple[VerifierKey, Checkpoint]:
        try:
            key, checkpoint = VerifierKey.parse(self.verifier_key), Checkpoint.parse(self.checkpoint)
        except Uncheckable:
            raise Tampered("A key or a checkpoint in the database is damaged.") from None
        if not checkpoint.is_signed_by(key):
            raise Tampered("A checkpoint in the database is not signed by its key.")
        return key, checkpoint


def all_keys(connection: Connection) -> list[SigningKey]:
    """Oldest first."""
    return [SigningKey(*row) for row in connection.execute(select(ledger_keys).order_by(ledger_keys.c.id))]


def current_key(connection: Connection) -> SigningKey | None:
    return max(all_keys(connection), default=None)


def add_key(connection: Connection, verifier_key: str, checkpoint: str) -> None:
    connection.execute(insert(ledger_keys).values(verifier_key=verifier_key, checkpoint=checkpoint))


def keep_checkpoint(connection: Connection, verifier_key: str, checkpoint: str) -> None:
    connection.execute(
        update(ledger_keys).where(ledger_keys.c.verifier_key == verifier_key).values(checkpoint=checkpoint)
    )
