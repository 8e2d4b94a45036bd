"""Which key signs the ledger. It changes only when the operator says so, and the ledger then records that."""

from collections.abc import Mapping
from pathlib import Path

from counterfoil.access.install_secret import FILE, VARIABLE, InstallSecret, find_secret, make_secret
from counterfoil.errors import ConfigError
from counterfoil.ledger.checkpoint import Signer, VerifierKey
from counterfoil.services.changes import differences
from counterfoil.services.desk import Desk
from counterfoil.services.notary import grown_head
from counterfoil.store.database import Connection, Database, lock_records
from counterfoil.store.signing_keys import SigningKey, add_key, current_key
from counterfoil.store.tree import Head

_HOW_TO_GO_ON = (
    "Restore the secret that the ledger was signed with. If it is lost, `counterfoil ledger rotate-key` starts a new"
    " key (see docs/how-to/ledger.md)."
)


def secret_of(database: Database, data_dir: Path, env: Mapping[str, str]) -> InstallSecret:
    """Makes one only for a ledger that was never signed."""
    if secret := find_secret(data_dir, env):
        return secret
    with database.write() as connection:
        lock_records(connection)  # of nodes that start together in one folder, one makes it
        if secret := find_secret(data_dir, env):
            return secret
        if current_key(connection):
            missing = f"The signing key is missing: {VARIABLE} is not set, and {data_dir / FILE} is gone."
            raise ConfigError(f"{missing} {_advice(database)}")
        return make_secret(data_dir)


def signer_of(desk: Desk, secret: InstallSecret) -> Signer:
    with desk.database.read() as connection:
        current = current_key(connection)
    if current is None:
        with desk.database.write() as connection:
            lock_records(connection)
            if (current := current_key(connection)) is None:
                return _adopt(desk, connection, secret, None)
    if not _is_current(secret, current):
        raise ConfigError(f"{secret.source}: does not give this ledger's signing key. {_advice(desk.database)}")
    return _signer(secret, current)


def rotate(desk: Desk, data_dir: Path, env: Mapping[str, str]) -> tuple[VerifierKey, InstallSecret]:
    secret = find_secret(data_dir, env)
    with desk.database.write() as connection:
        lock_records(connection)
        if current := current_key(connection):
            grown_head(connection, current)
        if secret is None or (current and _is_current(secret, current)):
            if secret and secret.source == VARIABLE:
                raise ConfigError(f"{VARIABLE}: gives the key that is in use. Set it to the new secret first.")
            secret = make_secret(data_dir)
        return _adopt(desk, connection, secret, current).key, secret


def _advice(database: Database) -> str:
    return f"Every node needs the same secret, in {VARIABLE}. " * database.is_shared + _HOW_TO_GO_ON


def _adopt(desk: Desk, connection: Connection, secret: InstallSecret, previous: SigningKey | None) -> Signer:
    signer = _signer(secret, previous)
    changes = differences({"verifier_key": previous and previous.verifier_key}, {"verifier_key": str(signer.key)})
    desk.audit(connection, "signing_key", "rotate" if previous else "create", signer.key.name, changes=changes)
    tree = Head.read(connection).tree
    add_key(connection, str(signer.key), signer.sign(tree.size, tree.root))
    return signer


def _is_current(secret: InstallSecret, current: SigningKey) -> bool:
    return str(_signer(secret, current).key) == current.verifier_key


def _signer(secret: InstallSecret, previous: SigningKey | None) -> Signer:
    """The ledger keeps its name when its key changes."""
    origin = previous.verifier_key.partition("+")[0] if previous else f"counterfoil/{secret.derive('origin')[:8].hex()}"
    return Signer(origin, secret.derive("ledger signing"))
