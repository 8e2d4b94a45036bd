"""Ledgers for tests, and checks that owe nothing to the product's own."""

import io
from hashlib import sha256

from counterfoil.access.install_secret import InstallSecret
from counterfoil.evidence.bundles import Bundle, BundleQuery
from counterfoil.evidence.checkpoints import CheckpointSigner, load_signer
from counterfoil.formats.bundle import check_bundle
from counterfoil.ledger.checkpoint import Checkpoint
from counterfoil.ledger.verifier import TrustAnchors
from counterfoil.store.ledger.verify import check_database
from tests.support.records import operator

SECRET = InstallSecret("made-up-install-secret-0f3c9a7715e2", "a test")
NO_TRUST = TrustAnchors()


def open_signer(database):
    return CheckpointSigner(database, load_signer(operator(database), SECRET))


def kept_from(database):
    checkpoints = open_signer(database)
    return TrustAnchors(checkpoints.key, Checkpoint.parse(checkpoints.checkpoint().note))


def verified(database, trust=NO_TRUST):
    with database.snapshot() as connection:
        return check_database(connection, trust, lambda _: None)


def bundle_of(database, **query):
    return b"".join(
        chunk.data for chunk in Bundle(operator(database), open_signer(database), BundleQuery(**query)).chunks()
    )


def verified_bundle(data, trust=NO_TRUST):
    return check_bundle(io.BytesIO(data), trust, lambda _: None)


def by_hand(database, *statements):
    with database.write() as connection:
        for statement in statements:
            assert connection.exec_driver_sql(statement).rowcount, statement


def flipped(data, place=-1):
    changed = bytearray(data)
    changed[place] ^= 1
    return bytes(changed)


def each_flipped(values):
    return ([*values[:place], flipped(value), *values[place + 1 :]] for place, value in enumerate(values))


def proves_consistency(proof, old_size, old_root, size, root):
    """The steps of RFC 9162, section 2.1.4.2."""
    if old_size == size:
        return not proof and old_root == root
    first, *rest = [old_root, *proof] if old_size.bit_count() == 1 else proof
    old_last, last, old, new = old_size - 1, size - 1, first, first
    while old_last & 1:
        old_last, last = old_last >> 1, last >> 1
    for digest in rest:
        if last == 0:
            return False
        if old_last & 1 or old_last == last:
            old, new = (sha256(b"\1" + digest + side).digest() for side in (old, new))
            while old_last and not old_last & 1:
                old_last, last = old_last >> 1, last >> 1
        else:
            new = sha256(b"\1" + new + digest).digest()
        old_last, last = old_last >> 1, last >> 1
    return (old, new, last) == (old_root, root, 0)
