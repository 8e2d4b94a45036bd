"""JSON-RPC 2.0 messages as MCP uses them. Values stay undecoded, so relaying a message changes no number in it."""

from dataclasses import dataclass
from typing import Any

import msgspec

from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, Members

Id = str | int

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INTERNAL_ERROR = -32603
REQUEST_TIMEOUT = -32001
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022

CANCELLED = "notifications/cancelled"
PROGRESS = "notifications/progress"
PROTOCOL_VERSION = "io.modelcontextprotocol/protocolVersion"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"


class BadMessage(BadJson):
    """The text is JSON, but not a JSON-RPC message."""


@dataclass(frozen=True, slots=True)
class Message:
    """A request, notification or response, with the text that it was parsed from."""

    text: bytes
    members: Members
    id: Id | None
    method: str | None
    params: Members

    @property
    def is_request(self) -> bool:
        return self.method is not None and self.id is not None

    @property
    def is_response(self) -> bool:
        return self.method is None

    @property
    def is_error(self) -> bool:
        return bytes(self.members.get("error", b"null")) != b"null"

    @property
    def error_code(self) -> int | None:
        code = jsontext.member(parse_members(self.members.get("error")), "code")
        return code if type(code) is int and abs(code) <= jsontext.MAX_COUNT else None

    @property
    def line(self) -> bytes:
        """The message on one line. In JSON, a line break can only be white space."""
        return self.text.removeprefix(b"\xef\xbb\xbf").translate(None, b"\r\n")

    def param(self, name: str) -> Any:
        return jsontext.member(self.params, name)

    def meta(self, name: str) -> Any:
        return jsontext.member(parse_members(self.params.get("_meta")), name)

    def with_value(self, path: tuple[str, ...], value: object) -> "Message":
        """Return the message with the value at `path` replaced, if it has one there."""
        edited = _replaced(self.text, path, value)
        return self if edited is self.text else read(edited)


def read(text: bytes) -> Message:
    """Parse a message. Raise `BadJson` if it is malformed."""
    if text.lstrip()[:1] == b"[":
        raise BadMessage("is a batch, which MCP no longer has. Send one message at a time")
    members = jsontext.load_members(text)
    method, given_id = jsontext.member(members, "method"), jsontext.member(members, "id")
    if not (isinstance(method, str) or ("method" not in members and ("result" in members or "error" in members))):
        raise BadMessage("must be a JSON-RPC message, with a method, a result or an error")
    return Message(text, members, as_id(given_id), method, parse_members(members.get("params")))


def read_from_client(text: bytes) -> Message:
    """Parse a message, and refuse one that a server might read differently from the gateway's record."""
    message = read(text)
    if message.method is not None and message.method.startswith("notifications/") == (message.id is not None):
        raise BadMessage("needs an id that is a string or a whole number, unless it is a notification, which has none")
    if jsontext.repeats_a_name(text, message.members) or (
        message.params and jsontext.repeats_a_name(bytes(message.members["params"]), message.params)
    ):
        raise BadMessage("repeats the name of a member")
    return message


def as_id(value: object) -> Id | None:
    return value if isinstance(value, str | int) and not isinstance(value, bool) else None


def parse_members(value: bytes | msgspec.Raw | None) -> Members:
    """Return the members of a JSON object. Any other value has none."""
    text = bytes(value or b"")
    return jsontext.load_members(text) if text.lstrip()[:1] == b"{" else {}


def error(request_id: Id | None, code: int, message: str, data: object = None) -> bytes:
    detail = {"code": code, "message": message} | ({"data": data} if data else {})
    return jsontext.dumps({"jsonrpc": "2.0", "id": request_id, "error": detail})


def cancellation(request_id: Id) -> bytes:
    return jsontext.dumps({"jsonrpc": "2.0", "method": CANCELLED, "params": {"requestId": request_id}})


def _replaced(text: bytes, path: tuple[str, ...], value: object) -> bytes:
    members, name = jsontext.load_members(text), path[0]
    if name not in members:
        return text
    old = bytes(members[name])
    if len(path) > 1 and not old.startswith(b"{"):
        return text
    new = _replaced(old, path[1:], value) if len(path) > 1 else jsontext.dumps(value)
    if new == old:
        return text
    pairs = (jsontext.dumps(key) + b":" + (new if key == name else bytes(raw)) for key, raw in members.items())
    return b"{%s}" % b",".join(pairs)
