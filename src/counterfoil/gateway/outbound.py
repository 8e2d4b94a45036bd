"""Builds the request that the provider gets: the client's own, with the few edits that the record names."""

from collections.abc import Mapping
from types import MappingProxyType
from urllib.parse import quote, unquote_plus, urlencode

from counterfoil.gateway import headers
from counterfoil.gateway.call import Call
from counterfoil.profiles.models import model_profile
from counterfoil.upstream.base import ProviderRequest
from counterfoil.wire import chat, output_limit
from counterfoil.wire.protocols import CHAT, MESSAGES

_PATHS = MappingProxyType({"chat": "/chat/completions", "messages": "/messages"})


def address(call: Call) -> ProviderRequest:
    info, request, target, protocol = call.info, call.sent, call.target, call.protocol
    assert target is not None
    provider, is_messages, hides_usage = target.provider, protocol is MESSAGES, False
    sent_headers = headers.to_provider(info, provider, anthropic=is_messages)
    path, body = info.path.removeprefix("/v1") + (f"?{info.query}" if info.query else ""), b""
    if call.translation:
        path, sent_headers = _PATHS[protocol.name], headers.translated(sent_headers, anthropic=is_messages)
        call.note_edit("translated")
    if provider.headers:
        sent_headers = headers.with_operators(sent_headers, provider.headers)
    if provider.query:
        path = _with_query(path, provider.query)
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
            body = output_limit.lowered(request, body, protocol.name, limit, model_profile(call.known_model))
            call.note_edit("budget_clamped")
        # `curl -d` calls every body a form.
        if request.boundary is None and "json" not in sent_headers.get("content-type", ""):
            sent_headers["content-type"] = "application/json"
    outbound = call.outbound = ProviderRequest(
        provider, info.method, path, sent_headers, body, info.request_id, hides_usage
    )
    outbound.is_messages, outbound.secrets = is_messages, provider.secrets
    return outbound


def _with_query(path: str, operators: Mapping[str, str]) -> str:
    """The client's other parameters stay as it wrote them."""
    path, _, query = path.partition("?")
    kept = [pair for pair in query.split("&") if pair and unquote_plus(pair.partition("=")[0]) not in operators]
    return f"{path}?{'&'.join([*kept, urlencode(operators, quote_via=quote)])}"
