"""What every request gets: a server span, log lines with its id, and headers for a browser."""

import json
import subprocess
import sys

import pytest

from counterfoil.tracing.spans import parse_traceparent
from tests.support.gateway import eventually
from tests.support.samples import CHAT

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_a_server_span_continues_the_callers_trace(traced, provider, otlp, langfuse, generation_of):
    provider.script = CHAT.script
    unsampled = CHAT.call(traced, headers={"traceparent": f"00-{TRACE}-{SPAN}-00"})
    headers = {"traceparent": f"00-{TRACE}-{SPAN}-01", "x-correlation-id": "served"}
    reply = CHAT.call(traced, headers=headers)
    for path in ("/api/health", "/api/logs/none", "/v1/responses/resp_none", "/nowhere"):
        traced.http.get(path, headers=headers)
    spans = otlp.wait_for(4, trace_id=TRACE)
    assert [(span.name, span["http.response.status_code"]) for span in spans] == [
        ("POST /v1/chat/completions", 200),
        ("GET /api/logs/{request_id}", 404),
        ("GET /v1/responses/{response_id}", 404),
        ("GET", 404),
    ]
    assert {(span.kind, span.parent_id, span["correlation_id"]) for span in spans} == {("SERVER", SPAN, "served")}
    assert generation_of(reply)["langfuse.trace.metadata.otel_trace_id"] == TRACE
    assert traced.row(reply)["log_metadata"]["otel_trace_id"] == TRACE
    assert "langfuse.trace.metadata.otel_trace_id" not in generation_of(unsampled).attributes
    assert langfuse.spans(kind="SERVER") == []
    assert {request.path for request in otlp.received} == {"/v1/traces"}  # FastAPI would send metrics and logs too
    assert {span.resource["service.name"] for span in otlp.spans()} == {"counterfoil"}


def test_without_a_parent_it_starts_a_trace(traced, provider, otlp, generation_of):
    provider.replies({}, status=500)
    reply = CHAT.call(traced)
    (span,) = otlp.wait_for(trace_id=generation_of(reply)["langfuse.trace.metadata.otel_trace_id"])
    assert (span.parent_id, span.error, span["correlation_id"]) == (None, "500", reply.headers["x-correlation-id"])


@pytest.mark.parametrize(
    "header",
    [f"ff-{TRACE}-{SPAN}-01", f"00-{'0' * 32}-{SPAN}-01", f"00-{TRACE}-{'0' * 16}-01", f"00-{TRACE}-{SPAN}-01-x", "x"],
)
def test_a_bad_traceparent_is_ignored(header):
    parent = parse_traceparent(header)
    assert (parent.span_id, len(parent.trace_id), parent.trace_id in header) == (None, 32, False)


@pytest.mark.parametrize("given", ["x" * 257, "a\x00b", "a\x1bb", "a\x7fb"])
def test_a_correlation_id_that_is_too_long_or_no_header_value_is_refused(traced, provider, given):
    with traced.send_raw(CHAT.path, CHAT.request, {"x-correlation-id": given}) as connection:
        assert (connection.recv(12), provider.received) == (b"HTTP/1.1 400", [])


def test_each_request_has_a_json_line(traced):
    given = 'größe" job_id=x \u2028!'
    reply = traced.http.get("/api/members/nobody", headers={"x-correlation-id": given.encode()})
    request_id = reply.headers["x-request-id"]
    (line,) = eventually(lambda: [json.loads(line) for line in traced.output.splitlines() if request_id in line])
    wanted = {"level": "info", "correlation_id": given, "route": "/api/members/{name}", "status": 404}
    assert {name: line[name] for name in wanted} == wanted


LOGGING = """
import logging, sys
from counterfoil.server.process import start_logging
start_logging(*sys.argv[1:])
text = "a\\n2030-01-01 ERROR forged\\r\\x1b[2J\\u2028"
logging.getLogger("counterfoil.runs.queue").info("Got %s", text, extra={"correlation_id": text, "job_id": "job-1"})
logging.getLogger("sqlalchemy.engine").info("a query with its values")
"""


def test_users_text_cannot_forge_a_line():
    def logged(*args):
        return subprocess.run([sys.executable, "-c", LOGGING, *args], capture_output=True, text=True, env={}).stderr

    first, second = logged().splitlines()
    assert first.endswith(r' INFO Got a correlation_id="a\n2030-01-01 ERROR forged\r\u001b[2J\u2028" job_id=job-1')
    assert second == r"  | 2030-01-01 ERROR forged\r\x1b[2J\u2028"
    (line,) = map(json.loads, logged("json", "debug").splitlines())
    assert (line["message"], line["job_id"]) == (f"Got {line['correlation_id']}", "job-1")
    assert logged("text", "warning") == ""


@pytest.mark.parametrize(("origin", "is_allowed"), [("http://app.test", True), ("http://foreign.test", False)])
def test_only_a_named_origin_may_read_the_exposed_headers(traced, provider, origin, is_allowed):
    provider.replies(
        CHAT.reply, headers={"access-control-allow-origin": "*", "access-control-allow-credentials": "true"}
    )
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key,x-trace-id"}
    preflight = traced.http.options(CHAT.path, headers={"origin": origin, "authorization": "", **asking})
    assert preflight.is_success == is_allowed
    assert preflight.headers.get("access-control-allow-headers") == ("x-api-key,x-trace-id" if is_allowed else None)
    ids = {"x-trace-id", "x-langfuse-trace-id", "x-correlation-id", "x-request-id"}
    from_a_page = {"origin": origin}
    for reply in (preflight, CHAT.call(traced, headers=from_a_page), traced.http.get("/api/logs", headers=from_a_page)):
        assert reply.headers.get("access-control-allow-origin") == (origin if is_allowed else None)
        assert "access-control-allow-credentials" not in reply.headers
        assert ids <= set(reply.headers["access-control-expose-headers"].split(", ")) & set(reply.headers)


def test_no_origin_is_allowed_by_default(gateway):
    reply = gateway.http.get("/api/health", headers={"origin": "http://app.test"})
    assert "access-control-allow-origin" not in reply.headers
