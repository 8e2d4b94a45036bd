import pytest

from counterfoil.tracing.tracer import MAX_BODY
from tests.support.gateway import ADMIN_KEY, PROVIDER_KEY
from tests.support.otlp import SECRET_KEY
from tests.support.samples import CHAT, MESSAGES, completion, message

USUAL = {"log_input_output": True, "sampling_rate": 1, "mask_sensitive_data": True, "max_logged_body_bytes": 1 << 20}


@pytest.fixture
def set_logging(traced):
    yield traced.set_logging
    traced.set_logging(**USUAL)


@pytest.mark.parametrize(
    ("settings", "bodies", "is_truncated"),
    [
        ({"log_input_output": False}, "disabled", False),
        ({"sampling_rate": 0}, "sampled_out", False),
        ({"max_logged_body_bytes": 10}, None, True),
    ],
)
def test_content_that_the_log_does_not_keep_is_in_no_span(
    traced, provider, otlp, langfuse, generation_of, set_logging, settings, bodies, is_truncated
):
    set_logging(**settings)
    blocks = [
        {"type": "thinking", "thinking": "canary"},
        {"type": "text", "text": "canary"},
        {"type": "tool_use", "id": "canary", "name": "canary", "input": {"canary": "canary"}},
    ]
    request = {"messages": [{"role": "user", "content": "canary"}], "stop_sequences": ["canary"], "canary": 1}
    provider.replies({"error": {"type": "canary", "message": "canary"}}, status=400)
    MESSAGES.call(traced, **request)
    provider.replies(message(content=blocks))
    reply = MESSAGES.call(traced, **request)
    for backend in (otlp, langfuse):
        span = generation_of(reply, backend)
        assert span.observed("usage_details") == {"input": 100, "output": 20}
        assert span.attributes.get("langfuse.observation.metadata.bodies") == bodies
        assert ["_truncated" in (span.observed(part) or {}) for part in ("input", "output")] == [is_truncated] * 2
        assert b"canary" not in backend.everything()


def test_no_credential_reaches_a_span_or_a_log_line(traced, provider, otlp, langfuse, generation_of, set_logging):
    set_logging(mask_sensitive_data=False)
    key = traced.new_key("leaky")
    secrets = [key, ADMIN_KEY, PROVIDER_KEY, SECRET_KEY, "made-up-otlp-token-31d9"]
    for secret in secrets:
        provider.replies({"error": {"message": f"bad key {secret}"}}, status=401)
        headers = {"x-correlation-id": secret, "session-id": secret, "authorization": f"Bearer {key}"}
        traced.http.get(f"/api/logs/{secret}?key={secret}", headers=headers)
        reply = CHAT.call(traced, headers=headers, model=secret, user=secret, messages=[f"production {secret}"])
    assert generation_of(reply).observed("input") == ["production mad***31d9"]
    otlp.wait_for(request_id=reply.headers["x-request-id"])
    sent = (otlp.everything() + langfuse.everything()).decode("latin-1") + traced.output
    assert [secret for secret in secrets if secret in sent] == []


def test_content_is_masked_as_in_the_row(traced, provider, generation_of):
    provider.replies(completion(text='{"password": "open sesame"}'))
    reply = CHAT.call(traced, messages=[{"role": "user", "content": "use sk-proj-Ab3dEf6hIj9kLm2nOp5qRs8t"}])
    span = generation_of(reply)
    assert span.observed("input") == traced.row(reply)["request_body"]["messages"]
    assert [word for word in ("sesame", "Ab3dEf6h") if word in repr(span.attributes)] == []


def test_a_span_has_a_size_limit_of_its_own(traced, provider, generation_of, set_logging):
    set_logging(max_logged_body_bytes=0, mask_sensitive_data=False)
    provider.script = CHAT.script
    span = generation_of(CHAT.call(traced, messages=["a" * MAX_BODY]))
    assert (span.observed("input")["_truncated"], span.observed("output")["content"]) == (True, "Hi there")
