"""Records for tests of the store."""

from counterfoil.pricing.cost import Cost
from counterfoil.records.record import Attempt, Caller, Labels, Record
from counterfoil.usage import Usage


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
