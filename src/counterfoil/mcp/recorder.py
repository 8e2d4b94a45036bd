"""Builds the records of MCP calls, masks their content and writes them to the sink."""

import asyncio
import logging
import re
from types import MappingProxyType
from typing import Any, NamedTuple

from msgspec.structs import replace

from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError, stack_trace
from counterfoil.core.ids import new_ulid
from counterfoil.gateway.capture import CAPTURE_FAILED, OFF_THE_LOOP_FROM, BodyCapture
from counterfoil.gateway.ports import Sink
from counterfoil.gateway.recorder import OpenRecord, Recorder, Status, build_record
from counterfoil.gateway.rejections import RejectionAggregator
from counterfoil.mcp.call import McpCall
from counterfoil.records.privacy import LivePrivacyFilter, PrivacyFilter
from counterfoil.records.record import Bodies, failed_outcome
from counterfoil.wire import jsonrpc, jsontext
from counterfoil.wire.jsonrpc import Message
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects

logger = logging.getLogger(__name__)


class MethodSpec(NamedTuple):
    """How the calls of one MCP method are described in their records."""

    name: str  # the record's `mcp_operation`
    resource_type: str | None = None
    name_param: str | None = None  # the parameter that names the resource
    list_member: str | None = None  # the member of the result that lists resources


_METHODS = MappingProxyType(
    {
        "tools/call": MethodSpec("tool_call", "tool", name_param="name"),
        "tools/list": MethodSpec("tool_list", "tool", list_member="tools"),
        "resources/read": MethodSpec("resource_read", "resource", name_param="uri"),
        "resources/list": MethodSpec("resource_list", "resource", list_member="resources"),
        "resources/templates/list": MethodSpec("resource_template_list", "resource", list_member="resourceTemplates"),
        "resources/subscribe": MethodSpec("resource_subscribe", "resource", name_param="uri"),
        "resources/unsubscribe": MethodSpec("resource_unsubscribe", "resource", name_param="uri"),
        "prompts/get": MethodSpec("prompt_get", "prompt", name_param="name"),
        "prompts/list": MethodSpec("prompt_list", "prompt", list_member="prompts"),
        "completion/complete": MethodSpec("complete"),
        "subscriptions/listen": MethodSpec("listen"),
        "initialize": MethodSpec("initialize"),
        "server/discover": MethodSpec("discover"),
        "GET": MethodSpec("listen"),
        "DELETE": MethodSpec("session_end"),
    }
)
_PRIVATE_IN_A_URI = re.compile(r"(?<=://)[^/]*@|[?#].*|(?<=^data:).*", re.DOTALL | re.IGNORECASE)


def get_method_spec(method: str | None) -> MethodSpec:
    return _METHODS.get(method or "", MethodSpec("other"))


def resource_name(request: Message) -> str | None:
    """Return the name for the record. It can never be erased, so a URI loses its password, query and inline data."""
    name_param = get_method_spec(request.method).name_param
    name = request.param(name_param) if name_param else None
    if not isinstance(name, str):
        return None
    return _PRIVATE_IN_A_URI.sub("", name[:4096]) if name_param == "uri" else name[:4096]


def arguments(request: Message) -> bytes:
    if get_method_spec(request.method).name_param == "name":
        return bytes(request.params.get("arguments", b"{}"))
    return jsontext.dumps({name: value for name, value in request.params.items() if name != "_meta"})


def is_tool_failure(rpc_response: Message) -> bool:
    return jsontext.member(jsonrpc.parse_members(rpc_response.members.get("result")), "isError") is True


def result_summary(request: Message, rpc_response: Message) -> bytes:
    """Return what is kept of a result: only the names in a list, or else all but images, audio and files."""
    if rpc_response.is_error:
        return b'{"error":%s}' % bytes(rpc_response.members["error"])
    text = bytes(rpc_response.members.get("result", b"null"))
    if listed := get_method_spec(request.method).list_member:
        entries = as_objects(as_object(jsontext.loads(text)).get(listed))
        return jsontext.dumps({"count": len(entries), "names": [entry.get("name") for entry in entries]})
    if b'"data"' not in text and b'"blob"' not in text:
        return text
    result = as_object(jsontext.loads(text))
    blocks: list[Any] = [message.get("content") for message in as_objects(result.get("messages"))]
    for block in (*as_objects(result.get("content")), *as_objects(result.get("contents")), *as_objects(blocks)):
        _omit_binary(block, "data")
        _omit_binary(block, "blob")
        _omit_binary(as_object(block.get("resource")), "blob")
    return jsontext.dumps(result)


def _omit_binary(block: JsonObject, name: str) -> None:
    if isinstance(encoded := block.get(name), str):
        block[name] = {"$binary": True, "size": len(encoded.rstrip("=")) * 3 // 4}


class McpRecorder:
    """Records MCP calls, and the starts and stops of stdio servers."""

    def __init__(self, privacy: LivePrivacyFilter, sink: Sink) -> None:
        self._privacy = privacy
        self._sink = sink
        self._rejections = RejectionAggregator(sink)
        self._recorder = Recorder(privacy, sink, self._rejections)

    def filter_for(self, call: McpCall) -> PrivacyFilter:
        return self._privacy.current.with_secrets(call.info.credential, *call.secrets)

    def begin(self, call: McpCall) -> None:
        """Write the record that remains if the gateway dies. No request may reach a server before this."""
        if call.message is None or not call.is_limited:
            return
        if call.is_handshake:
            self._sink.check_room()
            return
        record = self._open(call)
        record.begin(len(call.message.text))
        call.record = record

    async def end(self, call: McpCall, error: HttpError | None = None) -> None:
        """Write the final record, once. Every call ends here, before the client has its last byte."""
        if call.is_recorded:
            return
        bodies = await self._bodies(call)
        call.is_recorded = True
        status = _status(call, error)
        if call.record is None and _is_routine(call, status):
            return
        record = call.record or self._open(call)
        record.fields["response_headers"] = record.privacy.headers(call.response_headers)
        is_from_server = call.is_handshake and (status.code >= 500 or error is None)
        record.finish(error, status, bodies, is_refusal=not is_from_server)

    def record_process_event(
        self, opener: McpCall, name: str, reason: str, failed: bool, stderr_tail: bytes = b""
    ) -> None:
        """Record a `server_start` or `server_stop`, under the key and the run that the process was started for."""
        privacy = self.filter_for(opener)
        record = replace(
            build_record(opener.info, opener.caller, privacy),
            request_id=new_ulid(),
            timestamp_us=now_us(),
            log_type="mcp",
            endpoint=f"/mcp/{opener.server_name}/{name}",
            status_code=502 if failed else 200,
            outcome="error" if failed else "success",
            error_message=reason if failed else None,
            request_headers={},
            metadata=_metadata(opener.server_name, name, "server", opener.server_name) | {"mcp_reason": reason},
        )
        if stderr_tail and record.bodies:
            stderr = jsontext.dumps({"stderr": stderr_tail.decode(errors="replace")})
            is_sampled = BodyCapture(privacy, {}).is_sampled
            record.bodies = Bodies(response=privacy.body(stderr)) if is_sampled else Bodies(sampled_out=True)
        self._sink.end(record)

    def close(self) -> None:
        self._rejections.close()

    def _open(self, call: McpCall) -> OpenRecord:
        privacy, message = self.filter_for(call), call.message
        spec = get_method_spec(call.method or call.info.method)
        server, name = privacy.audit_label(call.server_name), message and resource_name(message)
        secrets, endpoint = (call.info.credential, *call.secrets), f"/mcp/{server}/{spec.name}"
        record = self._recorder.open(call.info, call.caller, secrets, log_type="mcp", endpoint=endpoint)
        record.started = call.started
        record.metadata = _metadata(server, spec.name, spec.resource_type, privacy.audit_label(name) if name else None)
        if call.method:
            record.metadata["mcp_method"] = privacy.audit_label(call.method[:4096])
        return record

    async def _bodies(self, call: McpCall) -> Bodies | None:
        request, rpc_response, privacy = call.message, call.rpc_response, self.filter_for(call)
        if not (request and call.record and call.record.capture):
            return None
        if not call.record.capture.is_sampled:
            return Bodies(sampled_out=True)
        if len(request.text) + len(rpc_response.text if rpc_response else b"") < OFF_THE_LOOP_FROM:
            return _masked(privacy, request, rpc_response)
        return await asyncio.to_thread(_masked, privacy, request, rpc_response)


def _masked(privacy: PrivacyFilter, request: Message, rpc_response: Message | None) -> Bodies:
    try:
        result = privacy.body(result_summary(request, rpc_response)) if rpc_response else None
        return Bodies(privacy.body(arguments(request)), result)
    except Exception as bug:  # noqa: BLE001 - the call keeps its response and its record
        logger.error("The content of an MCP call could not be kept:\n%s", stack_trace(bug))
        return Bodies(CAPTURE_FAILED, CAPTURE_FAILED)


def _metadata(server: str, name: str, resource_type: str | None, resource: str | None) -> dict[str, str | None]:
    return {
        "mcp_server": server,
        "mcp_operation": name,
        "mcp_resource_type": resource_type,
        "mcp_resource_name": resource,
    }


def _status(call: McpCall, error: HttpError | None) -> Status:
    """Describe how the call ended in our own words, since the server's are content."""
    status, rpc_response = call.status or 200, call.rpc_response
    if error is not None and rpc_response is None:
        return Status.from_error(error)
    outcome = failed_outcome(status)
    if rpc_response and rpc_response.is_error:
        code = rpc_response.error_code or "of no known code"
        return Status(status, outcome, f"The server answered with JSON-RPC error {code}.")
    if status >= 400:
        return Status(status, outcome, f"The server answered with status {status}.")
    if rpc_response and is_tool_failure(rpc_response):
        return Status(status, outcome, "The tool reported a failure.")
    return Status(status)


def _is_routine(call: McpCall, status: Status) -> bool:
    """Tell whether this is a step of the protocol that went as it should, which gets no record."""
    if status.outcome == "success":
        return True
    if call.status is None:
        return False
    if call.method == "server/discover":
        return status.code in (200, 400, 404, 405)  # how a server that needs a session says so
    return call.info.method != "POST" and status.code == 405
