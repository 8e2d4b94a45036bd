"""Ledgers for tests, and checks that owe nothing to the product's own."""

import io
from hashlib import sha256

from sqlalchemy import text

from counterfoil.access.install_secret import InstallSecret
from counterfoil.admin.settings import SettingsService
from counterfoil.core.budget import AccountId, Charge
from counterfoil.core.clock import DAY_US, now_us
from counterfoil.core.usage import Usage
from counterfoil.evidence.bundles import Bundle, BundleQuery
from counterfoil.evidence.checkpoints import CheckpointSigner, load_signer
from counterfoil.formats.bundle_check import check_bundle
from counterfoil.ledger.checkpoint import Checkpoint
from counterfoil.ledger.errors import Tampered
from counterfoil.ledger.verifier import TrustAnchors
from counterfoil.logs.retention import RetentionService
from counterfoil.pricing.cost import Cost
from counterfoil.records.record import Attempt, Labels
from counterfoil.runs.status import finish_job
from counterfoil.store.jobs.rows import TrialRow, add_job, add_trials
from counterfoil.store.ledger.verify import check_database
from tests.support.records import operator, record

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


def billed(name, days=0, run="run", cost=1234, **fields):
    """A call that counts in every column of the totals and the spend."""
    moment = now_us() - days * DAY_US
    usage = Usage(prompt_tokens=50, completion_tokens=7, cache_read_tokens=20, cache_write_tokens=9, reasoning_tokens=3)
    usual = {
        "timestamp_us": moment,
        "labels": Labels(run, "0" * 32, f"session-of-{run}"),
        "model": "m",
        "response_time_ms": 812.5,
        "ttft_ms": 90.25,
        "attempts": (Attempt("mock", "m", Cost(cost, "computed", cache_savings=-4, notional=5), 200, usage),),
        "charge": Charge(moment // DAY_US, (AccountId("key:1", 17), AccountId("run:a b@c", 0))),
    }
    return record(name, **usual | fields)


def sweep(database, **days):
    """Applies these retention periods. Unless they say otherwise, usage records go with their log rows."""
    SettingsService(operator(database)).update(
        {"log_retention_days": 30, "usage_retention_days": None} | days, confirm=True
    )
    return RetentionService(operator(database), pause=lambda _: None).enforce()


def ended_job(database, job_id, days=0):
    owner = {"workspace_id": 1, "member_id": 1, "key_id": 1, "correlation_id": "run", "fingerprint": "f", "shelf": ""}
    with database.write() as connection:
        add_job(connection, id=job_id, kind="harbor", status="running", created_us=now_us() - days * DAY_US, **owner)
        add_trials(
            connection, [TrialRow(job_id, 1, "a", "nop", None, "task", 1, "succeeded", 1, 2, 0.0, {"reward": 0})]
        )
        finish_job(connection, job_id, "succeeded", None)


def verdict_after(database, *changes, trust=NO_TRUST):
    """Returns why the database fails verification after some changes, or None if it passes. They are then undone."""
    with database.write() as connection:
        is_sqlite = connection.dialect.name == "sqlite"
        connection.exec_driver_sql(
            "PRAGMA defer_foreign_keys = ON" if is_sqlite else "SET LOCAL session_replication_role = replica"
        )
        for change in changes:
            assert connection.execute(text(change) if isinstance(change, str) else change).rowcount, change
        try:
            check_database(connection, trust, lambda _: None)
        except Tampered as error:
            return str(error)
        finally:
            connection.rollback()
