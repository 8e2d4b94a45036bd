"""Builds the request that the provider gets: the client's own, with the few edits that the record names."""

from types import MappingProxyType

from counterfoil.gateway import headers
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Outbound
from counterfoil.pricing.model_limits import is_openai
from counterfoil.wire import chat, output_limit
from counterfoil.wire.protocols import CHAT, MESSAGES

_PATHS = MappingProxyType({"chat": "/chat/completions", "messages": "/messages"})


def address(call: Call) -> Outbound:
    visit, request, target, protocol = call.visit, call.sent, call.target, call.protocol
    assert target is not None
    hides_usage = False
    sent_headers = headers.to_provider(visit, target.provider, anthropic=protocol is MESSAGES)
    path, body = visit.path.removeprefix("/v1") + (f"?{visit.query}" if visit.query else ""), b""
    if call.translation:
        path, sent_headers = _PATHS[protocol.name], headers.translated(sent_headers, anthropic=protocol is MESSAGES)
        call.note_edit("translated")
    if call.search:
        call.note_edit("web_search_intercepted")
    if request is not None:
        body = request.body
        if target.model and request.model and target.model != request.model:
            body = request.renamed(target.model)
            call.note_edit("model_renamed")
        if protocol is CHAT and (asking := chat.ask_for_usage(request, body)):
            body, hides_usage = asking, True
            call.note_edit("stream_usage_requested")
        if (limit := call.lowered_limit) is not None:
            body = output_limit.lowered(
                request, body, protocol.name, limit, is_openai=is_openai(call.provider_model or "")
            )
            call.note_edit("budget_clamped")
        # `curl -d` calls every body a form.
        if request.boundary is None and "json" not in sent_headers.get("content-type", ""):
            sent_headers["content-type"] = "application/json"
    call.outbound = Outbound(target.provider, visit.method, path, sent_headers, body, visit.request_id, hides_usage)
    return call.outbound
