"""`tool_choice` in Chat and Responses. They differ in how a function is named, and in how deep a list stands."""

from counterfoil.wire.jsontext import JsonObject, as_object, as_objects
from counterfoil.wire.search.wish import is_search_tool


def naming(choice: object, function: JsonObject) -> object:
    """With `function` wherever it named the search tool."""
    if not isinstance(choice, dict):
        return choice
    if "allowed_tools" in choice:
        return choice | {"allowed_tools": naming(choice["allowed_tools"], function)}
    if "tools" in choice:
        return choice | {"tools": [function if is_search_tool(tool) else tool for tool in as_objects(choice["tools"])]}
    return function if is_search_tool(choice) else choice


def relaxed(choice: object, function: JsonObject, *, may_search: bool) -> object:
    fields = as_object(choice)
    if "allowed_tools" in fields:
        inner = relaxed(fields["allowed_tools"], function, may_search=may_search)
        return inner if inner == "none" else fields | {"allowed_tools": inner}
    if "tools" in fields:
        tools = [tool for tool in as_objects(fields["tools"]) if may_search or tool != function]
        return fields | {"mode": "auto", "tools": tools} if tools else "none"
    return "auto" if choice in ("required", function) else choice
