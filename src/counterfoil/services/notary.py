"""Signs checkpoints, and only of a ledger that has grown from the ones signed before."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from counterfoil.errors import HttpError
from counterfoil.ledger.checkpoint import Signer
from counterfoil.ledger.errors import Tampered
from counterfoil.store.database import Connection, Database
from counterfoil.store.signing_keys import SigningKey, current_key, keep_checkpoint
from counterfoil.store.tree import Head, has_grown_from


class Signed(NamedTuple):
    size: int
    root: bytes
    note: str


class Notary:
    def __init__(self, database: Database, signer: Signer) -> None:
        self._database = database
        self._signer = signer
        self.key = signer.key
        self._latest: Signed | None = None  # whoever can write to the database cannot take this one back

    @contextmanager
    def signed(self) -> Iterator[tuple[Connection, Signed]]:
        """A snapshot, with its checkpoint."""
        earlier = self._latest
        with self._database.snapshot() as connection:
            if (current := current_key(connection)) is None or current.verifier_key != str(self.key):
                raise HttpError(503, "signing_key_changed", "The signing key was changed. Restart the server.")
            tree = grown_head(connection, current, earlier).tree
            signed = Signed(tree.size, tree.root, self._signer.sign(tree.size, tree.root))
            self._latest = max(signed, self._latest or signed)
            yield connection, signed

    def checkpoint(self) -> Signed:
        with self.signed() as (_, signed):
            return signed

    def keep(self, signed: Signed) -> None:
        """With it, a copy of the database shows how much of it this key has signed."""
        with self._database.write() as connection:
            keep_checkpoint(connection, str(self.key), signed.note)


def grown_head(connection: Connection, key: SigningKey, earlier: Signed | None = None) -> Head:
    head, (_, stored) = Head.read(connection), key.checked()
    for checkpoint in (stored, earlier) if earlier else (stored,):
        if not has_grown_from(connection, head, checkpoint.size, checkpoint.root):
            raise Tampered(f"The ledger no longer starts with the {checkpoint.size:,} entries that were signed.")
    return head
