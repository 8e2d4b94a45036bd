import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from counterfoil.core.clock import to_datetime
from tests.support.otlp import PUBLIC_KEY, SECRET_KEY
from tests.support.provider import event
from tests.support.samples import CHAT, HELLO, chunk

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
USAGE = {
    "prompt_tokens": 100,
    "prompt_tokens_details": {"cached_tokens": 60},
    "completion_tokens": 20,
    "completion_tokens_details": {"reasoning_tokens": 8},
}


def decoded(span):
    """The SDK writes texts in metadata as JSON, and we write them plain, so that a search finds them."""

    def value_of(name, value):
        try:
            value = json.loads(value) if isinstance(value, str) else value
        except ValueError:
            return value
        return datetime.fromisoformat(value) if name.endswith("_start_time") else value

    ours_alone = ("gen_ai.", "correlation_id")
    return {name: value_of(name, value) for name, value in span.attributes.items() if not name.startswith(ours_alone)}


def test_our_spans_match_those_of_the_langfuse_sdk(traced, provider, langfuse, tmp_path):
    provider.streams(
        [
            chunk({"content": "Let me look"}),
            chunk({"tool_calls": [CALL | {"index": 0}]}, "tool_calls"),
            chunk(usage=USAGE),
            event("[DONE]"),
        ]
    )
    headers = {"x-correlation-id": "like-the-sdk", "session-id": "job-7", "traceparent": f"00-{'e' * 32}-{'1' * 16}-01"}
    reply = CHAT.call(traced, headers=headers, stream=True, temperature=0.2, tools=TOOLS)
    row = traced.row(reply)
    ours = langfuse.wait_for(2, trace_id=row["trace_id"])
    from_the_row = ("request_id", "trace_id", "api_key_name", "provider", "endpoint", "status_code", "ttft_ms")
    call = {
        "account": {"public_key": PUBLIC_KEY, "secret_key": SECRET_KEY, "base_url": langfuse.origin},
        "trace": {
            "trace_name": "like-the-sdk",
            "user_id": "admin",
            "session_id": "job-7",
            "metadata": {"correlation_id": "like-the-sdk", "otel_trace_id": "e" * 32},
        },
        "first_token": to_datetime(ours[0].started_us + round(row["ttft_ms"] * 1000)).isoformat(),
        "generation": {
            "name": "chat gpt-4o-mini",
            "model": "gpt-4o-mini",
            "model_parameters": {"stream": True, "temperature": 0.2},
            "input": {"tools": TOOLS, "messages": HELLO},
            "output": {"role": "assistant", "content": "Let me look", "tool_calls": [CALL]},
            "usage_details": {"input": 40, "cache_read_input_tokens": 60, "output": 12, "output_reasoning_tokens": 8},
            "cost_details": {"total": 0.0000225},
            "metadata": {name: row[name] for name in (*from_the_row, "response_time_ms", "cost_source")}
            | {"streaming": True, "edits": row["log_metadata"]["edits"], "otel_trace_id": "e" * 32}
            | {"provider_model_name": "gpt-4o-mini", "cache_savings_usd": 0.0000045}
            | {"fallback_count": 0, "retry_count": 0},
        },
        "tools": [{"name": "weather", "input": {"city": "Köln"}, "metadata": {"tool_call_id": "call_1"}}],
    }
    peer = [sys.executable, "-P", Path(__file__).with_name("langfuse_peer.py")]
    subprocess.run(peer, input=json.dumps(call), text=True, env={"HOME": str(tmp_path)}, check=True, timeout=60)

    theirs = sorted(langfuse.wait_for(4, trace_id=row["trace_id"])[2:], key=lambda span: span.type)
    for our, their in zip(ours, theirs, strict=True):
        assert (our.name, our.path, decoded(our)) == (their.name, their.path, decoded(their))
        for header in ("authorization", "content-type"):
            assert our.headers[header] == their.headers[header]
    assert [tool.parent_id == generation.span_id for generation, tool in (ours, theirs)] == [True, True]
