"""Maps a client's tools to Chat functions, and function names back to the tools."""

import hashlib
import re
from typing import Literal, NamedTuple

from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject

_MAX_NAME = 64
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]")


class Tool(NamedTuple):
    """A tool as the client names it."""

    name: str
    namespace: str = ""
    kind: Literal["function", "custom", "tool_search"] = "function"


class ToolMap:
    """The functions that are offered to the provider, each under a unique name that it accepts."""

    def __init__(self) -> None:
        self.offered: dict[str, JsonObject] = {}
        self._tools: dict[str, Tool] = {}
        self._names: dict[Tool, str] = {}

    def function_name(self, tool: Tool) -> str:
        if tool not in self._names:
            name = tool.name if tool.namespace in ("", "functions") else f"{tool.namespace}__{tool.name}"
            name = sanitize(name, _MAX_NAME)
            if name in self._tools:
                name = sanitize(f"{name}.{tool.namespace}.{tool.kind}", _MAX_NAME)
            self._tools[name], self._names[tool] = tool, name
        return self._names[tool]

    def get_tool(self, name: str) -> Tool:
        return self._tools.get(name) or Tool(name)

    def offer(self, tool: Tool, description: str, schema: JsonObject, *, strict: bool | None = None) -> JsonObject:
        name = self.function_name(tool)
        function: JsonObject = {"name": name, "description": description, "parameters": object_schema(schema)}
        self.offered[name] = {"type": "function", "function": function | ({"strict": True} if strict else {})}
        return self.offered[name]


def object_schema(schema: JsonObject) -> JsonObject:
    """Return a tool's schema with the two fields that providers require."""
    return schema | {"type": schema.get("type", "object"), "properties": schema.get("properties", {})}


def sanitize(name: str, limit: int) -> str:
    """Return a name or an id in the characters and length that providers accept. Different ones stay different."""
    if len(name) <= limit and not _NOT_PLAIN.search(name):
        return name
    return f"{_NOT_PLAIN.sub('_', name[: limit - 9])}_{hashlib.sha256(jsontext.dumps(name)).hexdigest()[:8]}"


def parse_object(text: str) -> JsonObject | None:
    if jsontext.has_too_many_values(text):
        return None
    try:
        return jsontext.load_object(text.encode(errors="backslashreplace"))
    except BadJson:
        return None
