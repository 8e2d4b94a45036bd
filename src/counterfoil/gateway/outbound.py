"""Builds the request that the provider gets: the client's own, with the few edits that the record names."""

from collections.abc import Mapping
from urllib.parse import quote, unquote_plus, urlencode

from counterfoil.gateway import headers
from counterfoil.gateway.call import Call
from counterfoil.profiles.models import model_profile
from counterfoil.upstream.base import ProviderRequest


def address(call: Call) -> ProviderRequest:
    info, request, target, protocol = call.info, call.sent, call.target, call.protocol
    assert target is not None
    provider, endpoint, path, query = target.provider, call.endpoint, info.path, info.query
    sent_headers = headers.to_provider(info, provider, protocol)
    if call.translation:
        endpoint, query = call.translation.endpoint, ""
        path, sent_headers = endpoint.route, headers.translated(sent_headers, call.endpoint.protocol, protocol)
        call.note_edit("translated")
    if provider.headers:
        sent_headers = headers.with_operators(sent_headers, provider.headers)
    if call.search:
        call.note_edit("web_search_intercepted")
    prepared = protocol.prepare(
        endpoint, path, request, target.model, call.lowered_limit, model_profile(call.known_model)
    )
    for edit in prepared.edits:
        call.note_edit(edit)
    path = f"{prepared.path}?{query}" if query else prepared.path
    if provider.query:
        path = _with_query(path, provider.query)
    # `curl -d` calls every body a form.
    if request is not None and request.boundary is None and "json" not in sent_headers.get("content-type", ""):
        sent_headers["content-type"] = "application/json"
    outbound = call.outbound = ProviderRequest(
        provider, protocol, info.method, path, sent_headers, prepared.body, info.request_id, prepared.filter_events
    )
    outbound.secrets = provider.secrets
    return outbound


def _with_query(path: str, operators: Mapping[str, str]) -> str:
    """The client's other parameters stay as it wrote them."""
    path, _, query = path.partition("?")
    kept = [pair for pair in query.split("&") if pair and unquote_plus(pair.partition("=")[0]) not in operators]
    return f"{path}?{'&'.join([*kept, urlencode(operators, quote_via=quote)])}"
