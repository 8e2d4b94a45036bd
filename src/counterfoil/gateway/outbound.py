"""Builds the request that the provider gets: the client's own, with the few edits that the record names."""

from counterfoil.config import Target
from counterfoil.gateway import headers
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Outbound
from counterfoil.wire import chat
from counterfoil.wire.protocols import CHAT, MESSAGES

USAGE_REQUESTED = "stream_usage_requested"


def address(call: Call, target: Target) -> Outbound:
    visit, request, protocol = call.visit, call.request, call.endpoint.protocol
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
        # `curl -d` calls every body a form.
        if request.boundary is None and "json" not in sent_headers.get("content-type", ""):
            sent_headers["content-type"] = "application/json"
    path = visit.path.removeprefix("/v1") + (f"?{visit.query}" if visit.query else "")
    call.target = target
    call.outbound = Outbound(target.provider, visit.method, path, sent_headers, body)
    return call.outbound
