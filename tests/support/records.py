"""Records for tests of the store."""

import json
import random
import string
from functools import cache
from pathlib import Path

from counterfoil.access.audit import AuditRecordFactory
from counterfoil.access.context import OPERATOR, ServiceContext
from counterfoil.config import LoggingSettings
from counterfoil.core.usage import Usage
from counterfoil.pricing.cost import Cost
from counterfoil.records.privacy import PrivacyFilter
from counterfoil.records.record import Attempt, Bodies, Caller, Labels, Record
from counterfoil.store.logs.append import append


def record(request_id, **fields):
    usual = {
        "timestamp_us": 1_800_000_000_000_000,
        "caller": Caller(1, 1, "admin", 1, "admin"),
        "labels": Labels("run", "0" * 32),
        "method": "POST",
        "endpoint": "/v1/chat/completions",
        "status_code": 200,
        "outcome": "success",
        "attempts": (Attempt("mock", "model", Cost(1234, "computed"), 200, Usage(prompt_tokens=5)),),
    }
    return Record(request_id=request_id, **usual | fields)


def bodies(request, response=None):
    privacy = PrivacyFilter.create(LoggingSettings(max_logged_body_bytes=0))
    return Bodies(*(privacy.body(json.dumps(side).encode()) for side in (request, response)))


def write(database, records):
    with database.write() as connection:
        append(connection, list(records))


def operator(database):
    audit_records, no_folder = AuditRecordFactory(PrivacyFilter.create(LoggingSettings())), Path("/nonexistent")
    return ServiceContext(
        database, OPERATOR, audit_records, on_change=lambda: None, await_records=lambda: None, data_dir=no_folder
    )


def prose(size, seed):
    """Words of a large vocabulary, some common and most rare, as in real text."""
    dice = random.Random(seed)
    ranks = (int(20_000 ** dice.random()) for _ in range(size // 3))
    return " ".join(_word(rank) for rank in ranks)[:size]


@cache
def _word(rank):
    return "".join(random.Random(rank).choices(string.ascii_lowercase, k=2 + rank.bit_length() // 2))
