"""The spans of one model call. They are made from its record alone, which has been through the privacy gate."""

from counterfoil import money
from counterfoil.clock import to_datetime
from counterfoil.records.record import Record
from counterfoil.tracing.content import Content, arguments_of, content_of, is_conversation
from counterfoil.tracing.spans import Attributes, Span, as_root, observation, of_the_trace, span_id_for
from counterfoil.usage import Usage
from counterfoil.wire.jsontext import as_json
from counterfoil.wire.transcript import Turn

# Langfuse adds these up, so no token may be in two.
_BUCKETS = {
    "input": "input",
    "image_input": "input",
    "audio_input": "input_audio_tokens",
    "cache_read": "cache_read_input_tokens",
    "cache_write": "cache_creation_input_tokens",
    "cache_write_1h": "cache_creation_input_tokens",
    "output": "output",
    "image_output": "output",
    "audio_output": "output_audio_tokens",
    "reasoning": "output_reasoning_tokens",
}
_MAX_TOOL_SPANS = 256  # the output lists them all
_NOT_IN_A_BUCKET = ("cache_write_1h_tokens", "image_input_tokens", "image_output_tokens", "web_searches", "images")
_GEN_AI_PARAMETERS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed")},
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
}


def call_spans(record: Record) -> list[Span]:
    labels, content, operation = record.labels, content_of(record), _operation(record)
    name = f"{operation} {record.model}" if record.model else operation
    trace_name = name if labels.correlation_id == record.request_id else labels.correlation_id
    otel_trace_id = record.metadata.get("otel_trace_id")
    shared = of_the_trace(
        trace_name, record.caller.member_name, labels.session_id, labels.correlation_id, otel_trace_id
    )
    generation = Span(
        name,
        labels.trace_id,
        span_id_for(record.request_id),
        None,
        record.timestamp_us,
        _after(record, record.response_time_ms or 0),
        shared | as_root() | _for_langfuse(record, content) | _for_others(record, content, operation),
        "client",
        record.error_message,
    )
    tool_calls = content.tool_calls[:_MAX_TOOL_SPANS]
    return [generation, *(_tool_span(generation, shared, *numbered) for numbered in enumerate(tool_calls))]


def usage_details(usage: Usage) -> dict[str, int]:
    details = {"input": 0, "output": 0}
    for bucket, count in usage.buckets().items():
        if name := _BUCKETS.get(bucket):
            details[name] = details.get(name, 0) + count
    return details


def _operation(record: Record) -> str:
    if is_conversation(record):
        return "chat"
    return "embeddings" if record.endpoint == "/v1/embeddings" else "generate_content"


def _for_langfuse(record: Record, content: Content) -> Attributes:
    usage, cost = record.usage, money.to_usd(record.cost.amount)
    first_token = None if record.ttft_ms is None else to_datetime(_after(record, record.ttft_ms))
    return observation("generation", _metadata(record), record.error_message) | {
        "langfuse.observation.model.name": record.model,
        "langfuse.observation.model.parameters": as_json(content.parameters) if content.parameters else None,
        "langfuse.observation.input": content.input,
        "langfuse.observation.output": content.output,
        "langfuse.observation.usage_details": None if usage is None else as_json(usage_details(usage)),
        "langfuse.observation.cost_details": None if cost is None else as_json({"total": cost}),
        "langfuse.observation.completion_start_time": None if first_token is None else as_json(first_token),
    }


def _metadata(record: Record) -> dict[str, object]:
    attempts, bodies = record.attempts, record.bodies
    return {
        "fallback_count": 0,
        "retry_count": 0,
        **record.metadata,
        "request_id": record.request_id,
        "parent_request_id": record.parent_request_id,
        "trace_id": record.labels.trace_id,
        "agent_id": record.labels.agent_id,
        "api_key_name": record.caller.key_name,
        "tags": record.caller.tags or None,
        "provider": record.provider,
        "provider_model_name": attempts[-1].model if attempts else None,
        "endpoint": record.endpoint,
        "status_code": record.status_code,
        "response_time_ms": record.response_time_ms,
        "ttft_ms": record.ttft_ms,
        "cost_source": record.cost.source,
        "cache_savings_usd": money.to_usd(record.cost.cache_savings),
        "notional_cost_usd": money.to_usd(record.cost.notional),
        "bodies": "disabled" if bodies is None else "sampled_out" if bodies.sampled_out else None,
        "side_usage": (attempts and attempts[-1].side_usage) or None,
        **{name: getattr(record.usage, name, None) or None for name in _NOT_IN_A_BUCKET},
    }


def _for_others(record: Record, content: Content, operation: str) -> Attributes:
    """By OpenTelemetry's conventions for generative AI, where the totals include their parts."""
    usage, attempt = record.usage or Usage(), record.attempts[-1] if record.attempts else None
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": record.provider,
        "gen_ai.conversation.id": record.labels.session_id,
        "gen_ai.request.model": record.model,
        "gen_ai.response.model": attempt.served_model if attempt else None,
        "gen_ai.response.id": attempt.response_id if attempt else None,
        "gen_ai.response.finish_reasons": content.finish_reasons or None,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "error.type": record.error_message and record.metadata.get("error_code", str(record.status_code)),
        **{
            f"gen_ai.request.{_GEN_AI_PARAMETERS[name]}": value
            for name, value in content.parameters.items()
            if name in _GEN_AI_PARAMETERS and isinstance(value, int | float) and abs(value) < 2**63
        },
    }


def _tool_span(generation: Span, shared: Attributes, place: int, call: Turn) -> Span:
    """The gateway sees a tool asked for and never run, so this takes no time."""
    attributes = shared | observation("tool", {"tool_call_id": call.call_id or None})
    attributes |= {
        "langfuse.observation.input": arguments_of(call),
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.tool,
        "gen_ai.tool.call.id": call.call_id or None,
    }
    span_id, moment = span_id_for(generation.span_id, str(place)), generation.finished_us
    return Span(call.tool or "tool", generation.trace_id, span_id, generation.span_id, moment, moment, attributes)


def _after(record: Record, milliseconds: float) -> int:
    return record.timestamp_us + round(milliseconds * 1000)
