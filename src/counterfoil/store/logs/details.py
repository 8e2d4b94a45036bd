"""Stores the parts of a record that no query filters by, as one compressed value.

Its first byte is the version, which identifies the compression dictionary. A released dictionary never changes.
"""

from typing import Any

import msgspec

from counterfoil.records.record import Attempt, AuditEvent
from counterfoil.store.codec import Codec

_DICTIONARY = (
    b'"metadata":{"sdk_record":{"prompt_hash":"","response_hash":"","token_count":,"policy_tag":"default","event_id":"",'
    b'"client_id":"","client_seq":,"event_type":"interaction","commitment_alg":"hmac-sha256","agent":null,'
    b'"pii_signals":[],"event_metadata":{"policy_snapshot":{"schema":"foxy-policy-v1","pii_detection":true,'
    b'"max_token_threshold":50000,"prompt_injection":true,"regulated_data_mode":false,"enforcement_mode":"flag",'
    b'"confidence_threshold":"balanced","notify_on_breach":"immediate"},"policy_snapshot_hash":""},"occurred_at":null,'
    b'"org_id":"","local_verdict":{"policy_breach":false,"reason":"No rule applies.","risk_score":0,"decision":"clean",'
    b'"rules":[],"judge_provider":null,"judge_model":null},"verdict_hash":"","seq":,"chain_version":5,"prev_hash":"",'
    b'"chain_hash":"'
    b'"x-ratelimit-limit-requests":"","x-ratelimit-limit-tokens":"","x-ratelimit-remaining-requests":"",'
    b'"x-ratelimit-remaining-tokens":"","x-ratelimit-reset-requests":"","x-ratelimit-reset-tokens":"",'
    b'"openai-organization":"","openai-processing-ms":"","openai-project":"proj_","openai-version":"2020-10-01",'
    b'"anthropic-ratelimit-input-tokens-limit":"","anthropic-ratelimit-input-tokens-remaining":"",'
    b'"anthropic-ratelimit-input-tokens-reset":"","anthropic-ratelimit-output-tokens-limit":"",'
    b'"anthropic-ratelimit-requests-remaining":"","anthropic-organization-id":"","request-id":"req_",'
    b'"cf-cache-status":"DYNAMIC","cf-ray":"","server":"cloudflare","x-content-type-options":"nosniff",'
    b'"x-envoy-upstream-service-time":"","access-control-expose-headers":"X-Request-ID","cache-control":"no-cache",'
    b'"anthropic-version":"2023-06-01","anthropic-beta":"claude-code-,interleaved-thinking-,context-management-",'
    b'"anthropic-dangerous-direct-browser-access":"true","x-app":"cli","x-claude-code-session-id":"","x-api-key":"",'
    b'"x-codex-turn-metadata":"","originator":"codex_exec","session-id":"","accept":"text/event-stream",'
    b'"x-stainless-lang":"python","x-stainless-package-version":"","x-stainless-os":"Linux","x-stainless-arch":"x64",'
    b'"x-stainless-runtime":"CPython","x-stainless-runtime-version":"3.","x-stainless-async":"false",'
    b'"x-stainless-retry-count":"0","x-stainless-read-timeout":"600","x-stainless-timeout":"600",'
    b'"metadata":{"streaming":true,"edits":["stream_usage_requested","model_renamed"],"error_code":"'
    b'"cache_read_tokens":0,"cache_write_tokens":0,"cache_write_1h_tokens":0,"audio_input_tokens":0,'
    b'"reasoning_tokens":0,"audio_output_tokens":0},{"bucket":"cache_read","count":{"bucket":"cache_write","count":'
    b'"cache_savings":"prices":"genai-prices 0.4.0: openai/gpt-anthropic/claude-"source":"estimated"'
    b'{"server_hostname":"","service_version":"0.1.0","attempts":[{"provider":"","model":"","cost":{"amount":000000,'
    b'"source":"computed","prices":"config","lines":[{"bucket":"input","count":,"rate":000000000000},'
    b'{"bucket":"output","count":,"rate":000000000000}]},"status_code":200,"usage":{"prompt_tokens":,'
    b'"completion_tokens":},"served_model":"","provider_request_id":"req_","response_id":"chatcmpl-"}],'
    b'"request_headers":{"host":"127.0.0.1:8780","accept":"application/json","accept-encoding":"gzip, deflate, zstd",'
    b'"connection":"keep-alive","user-agent":"OpenAI/Python ","authorization":"Bea***","x-correlation-id":"",'
    b'"content-type":"application/json","content-length":""},"response_headers":{"date":" GMT",'
    b'"content-type":"text/event-stream; charset=utf-8","x-provider-request-id":"req_"}}'
)


class Details(msgspec.Struct, omit_defaults=True):
    """The contents of a log row's `details` column. Ledger leaves hash its JSON, so never rename a field."""

    server_hostname: str
    service_version: str
    attempts: tuple[Attempt, ...] = ()
    metadata: dict[str, Any] = {}
    request_headers: dict[str, str] = {}
    response_headers: dict[str, str] = {}
    error_stack_trace: str | None = None
    event: AuditEvent | None = None


class DetailsCodec(Codec):
    """A codec with the dictionary for `Details`."""

    def __init__(self) -> None:
        super().__init__(_DICTIONARY)

    def details(self, packed: bytes) -> Details:
        return msgspec.json.decode(self.unpack(packed), type=Details)
