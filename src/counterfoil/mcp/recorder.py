"""What a row says of a request and of its answer.

Turns an operation into its record, through the gate and into the sink.
"""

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
    operation: str
    resource_type: str | None = None
    named_by: str | None = None  # the parameter that names the resource
    lists: str | None = None  # the member of the result that lists resources


_KINDS = MappingProxyType(
    {
        "tools/call": MethodSpec("tool_call", "tool", named_by="name"),
        "tools/list": MethodSpec("tool_list", "tool", lists="tools"),
        "resources/read": MethodSpec("resource_read", "resource", named_by="uri"),
        "resources/list": MethodSpec("resource_list", "resource", lists="resources"),
        "resources/templates/list": MethodSpec("resource_template_list", "resource", lists="resourceTemplates"),
        "resources/subscribe": MethodSpec("resource_subscribe", "resource", named_by="uri"),
        "resources/unsubscribe": MethodSpec("resource_unsubscribe", "resource", named_by="uri"),
        "prompts/get": MethodSpec("prompt_get", "prompt", named_by="name"),
        "prompts/list": MethodSpec("prompt_list", "prompt", lists="prompts"),
        "completion/complete": MethodSpec("complete"),
        "subscriptions/listen": MethodSpec("listen"),
        "initialize": MethodSpec("initialize"),
        "server/discover": MethodSpec("discover"),
        "GET": MethodSpec("listen"),
        "DELETE": MethodSpec("session_end"),
    }
)
_PRIVATE_IN_A_URI = re.compile(r"(?<=://)[^/]*@|[?#].*|(?<=^data:).*", re.DOTALL | re.IGNORECASE)


def kind_of(method: str | None) -> MethodSpec:
    return _KINDS.get(method or "", MethodSpec("other"))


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
    return jsontext.member(jsonrpc.parse_members(answer.members.get("result")), "isError") is True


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


class McpRecorder:
    def __init__(self, privacy: LivePrivacyFilter, sink: Sink) -> None:
        self._privacy = privacy
        self._sink = sink
        self._rejections = RejectionAggregator(sink)
        self._recorder = Recorder(privacy, sink, self._rejections)

    def filter_for(self, operation: McpCall) -> PrivacyFilter:
        return self._privacy.current.with_secrets(operation.info.credential, *operation.secrets)

    def begin(self, operation: McpCall) -> None:
        """Writes the record that stands if the process dies. No request may reach a server before this."""
        if operation.message is None or not operation.is_limited:
            return
        if operation.is_handshake:
            self._sink.check_room()
            return
        record = self._open(operation)
        record.begin(len(operation.message.text))
        operation.record = record

    async def end(self, operation: McpCall, error: HttpError | None = None) -> None:
        """The one exit of every operation. It runs before the client has its last byte."""
        if operation.is_recorded:
            return
        bodies = await self._bodies(operation)
        operation.is_recorded = True
        status = _status(operation, error)
        if operation.record is None and _is_routine(operation, status):
            return
        record = operation.record or self._open(operation)
        record.fields["response_headers"] = record.privacy.headers(operation.response_headers)
        is_servers_doing = operation.is_handshake and (status.code >= 500 or error is None)
        record.finish(error, status, bodies, is_refusal=not is_servers_doing)

    def note_process(self, opener: McpCall, name: str, why: str, failed: bool, last_words: bytes = b"") -> None:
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
            error_message=why if failed else None,
            request_headers={},
            metadata=_metadata(opener.server_name, name, "server", opener.server_name) | {"mcp_reason": why},
        )
        if last_words and record.bodies:
            stderr = jsontext.dumps({"stderr": last_words.decode(errors="replace")})
            is_sampled = BodyCapture(privacy, {}).is_sampled
            record.bodies = Bodies(response=privacy.body(stderr)) if is_sampled else Bodies(sampled_out=True)
        self._sink.end(record)

    def close(self) -> None:
        self._rejections.close()

    def _open(self, operation: McpCall) -> OpenRecord:
        privacy, message = self.filter_for(operation), operation.message
        kind = kind_of(operation.method or operation.info.method)
        server, name = privacy.audit_label(operation.server_name), message and resource_name(message)
        secrets, endpoint = (operation.info.credential, *operation.secrets), f"/mcp/{server}/{kind.operation}"
        record = self._recorder.open(operation.info, operation.caller, secrets, log_type="mcp", endpoint=endpoint)
        record.started = operation.started
        record.metadata = _metadata(
            server, kind.operation, kind.resource_type, privacy.audit_label(name) if name else None
        )
        if operation.method:
            record.metadata["mcp_method"] = privacy.audit_label(operation.method[:4096])
        return record

    async def _bodies(self, operation: McpCall) -> Bodies | None:
        request, answer, privacy = operation.message, operation.answer, self.filter_for(operation)
        if not (request and operation.record and operation.record.capture):
            return None
        if not operation.record.capture.is_sampled:
            return Bodies(sampled_out=True)
        if len(request.text) + len(answer.text if answer else b"") < OFF_THE_LOOP_FROM:
            return _masked(privacy, request, answer)
        return await asyncio.to_thread(_masked, privacy, request, answer)


def _masked(privacy: PrivacyFilter, request: Message, answer: Message | None) -> Bodies:
    try:
        result = privacy.body(result_summary(request, answer)) if answer else None
        return Bodies(privacy.body(arguments(request)), result)
    except Exception as bug:  # noqa: BLE001 - the operation keeps its reply and its record
        logger.error("The content of an MCP operation could not be kept:\n%s", stack_trace(bug))
        return Bodies(CAPTURE_FAILED, CAPTURE_FAILED)


def _metadata(server: str, name: str, resource_type: str | None, resource: str | None) -> dict[str, str | None]:
    return {
        "mcp_server": server,
        "mcp_operation": name,
        "mcp_resource_type": resource_type,
        "mcp_resource_name": resource,
    }


def _status(operation: McpCall, error: HttpError | None) -> Status:
    """Describe how the call ended in our own words, since the server's are content."""
    status, answer = operation.status or 200, operation.answer
    if error is not None and answer is None:
        return Status.from_error(error)
    outcome = failed_outcome(status)
    if answer and answer.is_error:
        code = answer.error_code or "of no known code"
        return Status(status, outcome, f"The server answered with JSON-RPC error {code}.")
    if status >= 400:
        return Status(status, outcome, f"The server answered with status {status}.")
    if answer and is_tool_failure(answer):
        return Status(status, outcome, "The tool reported a failure.")
    return Status(status)


def _is_routine(operation: McpCall, status: Status) -> bool:
    """Tell whether this is a step of the protocol that went as it should, which gets no record."""
    if status.outcome == "success":
        return True
    if operation.status is None:
        return False
    if operation.method == "server/discover":
        return status.code in (200, 400, 404, 405)  # how a server of the older generation says so
    return operation.info.method != "POST" and status.code == 405
