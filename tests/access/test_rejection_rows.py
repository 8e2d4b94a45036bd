import json
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from counterfoil.gateway.rejections import MAX_ADDRESSES, WINDOW_SECONDS, RejectionAggregator
from counterfoil.records.record import Caller
from tests.support.budgets import MODELS, dime, unique
from tests.support.flood import flood
from tests.support.records import record
from tests.support.samples import CHAT
from tests.support.sizes import size

REFUSALS = size(10_000, full=100_000)


@pytest.mark.parametrize(("limit", "status"), [({"budget_usd": 0}, 429), ({"allowed_models": []}, 403)])
def test_a_rejection_row_has_masked_headers_and_no_body(priced, limit, status):
    name = unique("key")
    key = priced.new_key(name, tags=["nightly"], **limit)
    row = priced.row(dime(priced, key, messages=[{"role": "user", "content": "private words"}]))
    assert (row["status_code"], row["api_key_name"], row["tags"], row["model"]) == (status, name, ["nightly"], "dime")
    assert (row["request_body"], row["response_body"], row["cost_usd"]) == (None, None, 0)
    assert row["request_headers"]["authorization"] == f"Bea***{key[-4:]}"
    assert row["error_message"]
    assert row["log_metadata"]["suppressed_since_last"] == 0


def test_the_next_row_counts_those_left_out_and_addresses_cannot_multiply_rows():
    now, rows = 0, []
    rejections = RejectionAggregator(SimpleNamespace(end=rows.append), lambda: now)
    for status in (429, 429, 403, 429):
        rejections.note(record("first", status_code=status))
    now = WINDOW_SECONDS
    rejections.note(record("later", status_code=429))
    assert [(row.status_code, row.metadata["suppressed_since_last"]) for row in rows] == [(429, 0), (403, 0), (429, 2)]
    for number in range(5000):
        rejections.note(record("stranger", status_code=401, caller=Caller(), client_ip=f"10.0.{number}"))
    assert len(rows) == 3 + MAX_ADDRESSES + 1


def resident_mb(gateway):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{gateway.process.pid}/status").read_text())[1]) / 1000


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_thousands_of_refusals_add_few_rows_and_no_memory(start):
    def request(number):
        key = keys[number % 4] or f"sk-made-up-{number}"
        head = f"POST {CHAT.path} HTTP/1.1\r\nx-api-key: {key}\r\nx-correlation-id: run-{number}\r\n"
        return f"{head}content-length: {len(body)}\r\n\r\n{body}".encode()

    gateway, body = start(extra=MODELS), json.dumps(CHAT.request | {"model": "dime"})
    limits = [{"budget_usd": 0}, {"allowed_models": []}, {"allowed_models": [], "rate_limit_rpm": 1}]
    keys = [*(gateway.new_key(unique("key"), **limit) for limit in limits), None]
    began, memory = time.monotonic(), []
    for first in range(0, REFUSALS, 1000):
        assert set(flood(gateway, [request(number) for number in range(first, first + 1000)])) <= {401, 403, 429}
        memory.append(resident_mb(gateway))
    windows = (time.monotonic() - began) // WINDOW_SECONDS + 2
    assert memory[-1] - memory[len(memory) // 10] < size(1, full=5)

    gateway.stop()
    gateway.start()
    pages = [gateway.http.get(f"/api/logs?page_size=200&log_type={kind}").json() for kind in ("endpoint", "audit")]
    rows = [row for page in pages for row in page["items"] if row["log_metadata"].get("rejected")]
    assert len(rows) <= 6 * windows
    assert sum(1 + row["log_metadata"]["suppressed_since_last"] for row in rows) == REFUSALS


def test_a_loop_of_mistakes_leaves_a_bounded_number_of_rows():
    rows = []
    rejections = RejectionAggregator(SimpleNamespace(end=rows.append), lambda: 0)
    for number in range(1000):
        rejections.note(record(str(number), status_code=404), own_rows=100)
    rejections.close()
    assert [row.metadata["suppressed_since_last"] for row in rows] == [0] * 100 + [899]
