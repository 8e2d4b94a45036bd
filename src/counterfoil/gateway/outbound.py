"""Builds the request that the provider gets: the client's own, with the few edits that the record names."""

from counterfoil.gateway import headers
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Outbound
from counterfoil.pricing.model_limits import is_openai
from counterfoil.wire import chat, output_limit
from counterfoil.wire.protocols import CHAT, MESSAGES

USAGE_REQUESTED = "stream_usage_requested"


def address(call: Call) -> Outbound:
    visit, request, target, protocol = call.visit, call.request, call.target, call.endpoint.protocol
    assert target is not None
    sent_headers = headers.to_provider(visit, target.provider, anthropic=protocol is MESSAGES)
    body = b""
    if request is not None:
        body = request.body
        if target.model and request.model and target.model != request.model:
            body = request.renamed(target.model)
            call.note_edit("model_renamed")
        if protocol is CHAT and (asking := chat.ask_for_usage(request, body)):
            body = asking
            call.note_edit(USAGE_REQUESTED)
        if (limit := call.lowered_limit) is not None:
            body = output_limit.lowered(
                request, body, protocol.name, limit, is_openai=is_openai(call.provider_model or "")
            )
            call.note_edit("budget_clamped")
        # `curl -d` calls every body a form.
        if request.boundary is None and "json" not in sent_headers.get("content-type", ""):
            sent_headers["content-type"] = "application/json"
    path = visit.path.removeprefix("/v1") + (f"?{visit.query}" if visit.query else "")
    call.outbound = Outbound(target.provider, visit.method, path, sent_headers, body, visit.request_id)
    return call.outbound
