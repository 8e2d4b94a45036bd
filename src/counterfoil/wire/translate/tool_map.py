"""A client's tools as Chat functions, and the way back from a function's name."""

import hashlib
import re
from typing import Literal, NamedTuple

from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject

_MAX_NAME = 64
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]")


class Tool(NamedTuple):
    name: str
    namespace: str = ""
    kind: Literal["function", "custom", "tool_search"] = "function"


class ToolMap:
    def __init__(self) -> None:
        self.offered: dict[str, JsonObject] = {}
        self._tools: dict[str, Tool] = {}
        self._names: dict[Tool, str] = {}

    def name_of(self, tool: Tool) -> str:
        if tool not in self._names:
            name = tool.name if tool.namespace in ("", "functions") else f"{tool.namespace}__{tool.name}"
            name = plain(name, _MAX_NAME)
            if name in self._tools:
                name = plain(f"{name}.{tool.namespace}.{tool.kind}", _MAX_NAME)
            self._tools[name], self._names[tool] = tool, name
        return self._names[tool]

    def tool_named(self, name: str) -> Tool:
        return self._tools.get(name) or Tool(name)

    def offer(self, tool: Tool, description: str, schema: JsonObject, *, strict: bool | None = None) -> JsonObject:
        name = self.name_of(tool)
        function: JsonObject = {"name": name, "description": description, "parameters": object_schema(schema)}
        self.offered[name] = {"type": "function", "function": function | ({"strict": True} if strict else {})}
        return self.offered[name]


def object_schema(schema: JsonObject) -> JsonObject:
    """Providers refuse a tool's schema without these two fields."""
    return schema | {"type": schema.get("type", "object"), "properties": schema.get("properties", {})}


def plain(name: str, limit: int) -> str:
    """A name or an id in the characters and length that providers take. Different ones stay different."""
    if len(name) <= limit and not _NOT_PLAIN.search(name):
        return name
    return f"{_NOT_PLAIN.sub('_', name[: limit - 9])}_{hashlib.sha256(jsontext.dumps(name)).hexdigest()[:8]}"


def parsed_object(text: str) -> JsonObject | None:
    try:
        return jsontext.load_object(text.encode(errors="backslashreplace"))
    except BadJson:
        return None
