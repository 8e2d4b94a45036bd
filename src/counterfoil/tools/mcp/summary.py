"""What a row says of a request and of its answer."""

import re
from types import MappingProxyType
from typing import Any, NamedTuple

from counterfoil.wire import jsonrpc, jsontext
from counterfoil.wire.jsonrpc import Message
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects


class Kind(NamedTuple):
    operation: str
    resource_type: str | None = None
    named_by: str | None = None  # the parameter that names the resource
    lists: str | None = None  # the member of the result that lists resources


_KINDS = MappingProxyType(
    {
        "tools/call": Kind("tool_call", "tool", named_by="name"),
        "tools/list": Kind("tool_list", "tool", lists="tools"),
        "resources/read": Kind("resource_read", "resource", named_by="uri"),
        "resources/list": Kind("resource_list", "resource", lists="resources"),
        "resources/templates/list": Kind("resource_template_list", "resource", lists="resourceTemplates"),
        "resources/subscribe": Kind("resource_subscribe", "resource", named_by="uri"),
        "resources/unsubscribe": Kind("resource_unsubscribe", "resource", named_by="uri"),
        "prompts/get": Kind("prompt_get", "prompt", named_by="name"),
        "prompts/list": Kind("prompt_list", "prompt", lists="prompts"),
        "completion/complete": Kind("complete"),
        "subscriptions/listen": Kind("listen"),
        "initialize": Kind("initialize"),
        "server/discover": Kind("discover"),
        "GET": Kind("listen"),
        "DELETE": Kind("session_end"),
    }
)
_PRIVATE_IN_A_URI = re.compile(r"(?<=://)[^/]*@|[?#].*|(?<=^data:).*", re.DOTALL | re.IGNORECASE)


def kind_of(method: str | None) -> Kind:
    return _KINDS.get(method or "", Kind("other"))


def resource_name(request: Message) -> str | None:
    """It can never be erased, so a URI goes without its password, query and inline data."""
    named_by = kind_of(request.method).named_by
    name = request.param(named_by) if named_by else None
    if not isinstance(name, str):
        return None
    return _PRIVATE_IN_A_URI.sub("", name[:4096]) if named_by == "uri" else name[:4096]


def arguments(request: Message) -> bytes:
    if kind_of(request.method).named_by == "name":
        return bytes(request.params.get("arguments", b"{}"))
    return jsontext.dumps({name: value for name, value in request.params.items() if name != "_meta"})


def is_tool_failure(answer: Message) -> bool:
    return jsontext.member(jsonrpc.members_of(answer.members.get("result")), "isError") is True


def result_summary(request: Message, answer: Message) -> bytes:
    """The names in a list. Of any other result, all but its images, sounds and files."""
    if answer.is_error:
        return b'{"error":%s}' % bytes(answer.members["error"])
    text = bytes(answer.members.get("result", b"null"))
    if listed := kind_of(request.method).lists:
        entries = as_objects(as_object(jsontext.loads(text)).get(listed))
        return jsontext.dumps({"count": len(entries), "names": [entry.get("name") for entry in entries]})
    if b'"data"' not in text and b'"blob"' not in text:
        return text
    result = as_object(jsontext.loads(text))
    blocks: list[Any] = [message.get("content") for message in as_objects(result.get("messages"))]
    for block in (*as_objects(result.get("content")), *as_objects(result.get("contents")), *as_objects(blocks)):
        _leave_out(block, "data")
        _leave_out(block, "blob")
        _leave_out(as_object(block.get("resource")), "blob")
    return jsontext.dumps(result)


def _leave_out(block: JsonObject, name: str) -> None:
    if isinstance(encoded := block.get(name), str):
        block[name] = {"$binary": True, "size": len(encoded.rstrip("=")) * 3 // 4}
