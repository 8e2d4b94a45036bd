"""The requests of a call that searches: the client's own, and then one for each further round.

`tool_choice` in Chat and Responses. They differ in how a function is named, and in how deep a list stands.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from counterfoil.core.errors import HttpError
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text
from counterfoil.wire.request import ModelRequest, read_json_request
from counterfoil.wire.search.calls import SearchCall
from counterfoil.wire.search.options import SearchOptions, free_name, is_search_tool

SearchCalls = Mapping[int, SearchCall]  # by the place of their calls in a round's reply


class SearchRequests(ABC):
    history_field: ClassVar[str] = "messages"
    trace: ClassVar[bytes]  # what an earlier search leaves in the history

    def __init__(self, request: ModelRequest) -> None:
        self._asked = request
        self._tools = _listed(request.get("tools"))
        self._own_tools = [tool for tool in self._tools if not is_search_tool(tool)]
        self._own_names = {name_of(tool) for tool in self._own_tools}
        self.function = free_name(self._own_names)
        tool = self._search_tool()
        self.wish = None if tool is None else SearchOptions.of(tool)
        self._history: list[Any] = []

    @classmethod
    def may_concern(cls, request: ModelRequest) -> bool:
        """Told without parsing."""
        members = request.members
        in_tools = b'"web_search' in bytes(members.get("tools", b""))
        return in_tools or "web_search_options" in members or cls.trace in request.body

    def first(self) -> ModelRequest | None:
        """None if the request can go as it is."""
        given = self._asked.get(self.history_field)
        if not isinstance(given, list | str | None):
            raise HttpError(400, "invalid_request", f"`{self.history_field}` must be a list.", param=self.history_field)
        self._history = self._retold([{"role": "user", "content": given}] if isinstance(given, str) else given or [])
        if self.wish is None:
            return self._request({}) if isinstance(given, list) and self._history != given else None
        return self._request({"tools": self._with_function(self.wish), "tool_choice": self._first_choice()})

    def next(self, reply: JsonObject, lookups: SearchCalls, *, may_search: bool) -> ModelRequest:
        assert self.wish is not None
        self._history = self._continued(reply, lookups)
        tools, choice = self._with_function(self.wish), self._later_choice(may_search=may_search)
        if not may_search:
            # Some providers refuse a history of calls from a request that has no tools.
            tools, choice = (self._own_tools, choice) if self._own_tools else (tools, self._no_calls())
        return self._request({"tools": tools, "tool_choice": choice})

    def _search_tool(self) -> JsonObject | None:
        return next(filter(is_search_tool, self._tools), None)

    def _no_calls(self) -> object:
        return "none"

    def _with_function(self, wish: SearchOptions) -> list[Any]:
        """It takes the tool's place, since a cache marker covers the tools before it."""
        place = next((place for place, tool in enumerate(self._tools) if is_search_tool(tool)), len(self._tools))
        return [*self._own_tools[:place], self._function_tool(wish), *self._own_tools[place:]]

    def _request(self, changes: JsonObject) -> ModelRequest:
        """None takes a member out. The others keep their bytes."""
        changes = changes | {self.history_field: self._history, "web_search_options": None}
        members = {name: value for name, value in self._asked.members.items() if name not in changes}
        members |= {name: msgspec.Raw(jsontext.dumps(value)) for name, value in changes.items() if value is not None}
        return read_json_request(jsontext.dumps(members))

    @abstractmethod
    def _function_tool(self, wish: SearchOptions) -> JsonObject: ...

    @abstractmethod
    def _first_choice(self) -> object:
        """The request's `tool_choice`, naming the function where it named the tool."""

    @abstractmethod
    def _later_choice(self, *, may_search: bool) -> object:
        """A search has met any demand for a call. Demanding it again would never end."""

    @abstractmethod
    def _retold(self, history: list[Any]) -> list[Any]:
        """With earlier searches as calls of the function."""

    @abstractmethod
    def _continued(self, reply: JsonObject, lookups: SearchCalls) -> list[Any]:
        """The history with a round's reply, and an answer to each of its calls."""


def name_of(tool: object) -> str:
    """Chat keeps it one level down, under the name of the type."""
    fields = as_object(tool)
    return as_text(fields.get("name") or as_object(fields.get(as_text(fields.get("type")))).get("name"))


def _listed(tools: object) -> list[Any]:
    if not isinstance(tools, list | None):
        raise HttpError(400, "invalid_request", "`tools` must be a list.", param="tools")
    return tools or []


def rename_choice(choice: object, function: JsonObject) -> object:
    """With `function` wherever it named the search tool."""
    if not isinstance(choice, dict):
        return choice
    if "allowed_tools" in choice:
        return choice | {"allowed_tools": rename_choice(choice["allowed_tools"], function)}
    if "tools" in choice:
        return choice | {"tools": [function if is_search_tool(tool) else tool for tool in as_objects(choice["tools"])]}
    return function if is_search_tool(choice) else choice


def relax_choice(choice: object, function: JsonObject, *, may_search: bool) -> object:
    fields = as_object(choice)
    if "allowed_tools" in fields:
        inner = relax_choice(fields["allowed_tools"], function, may_search=may_search)
        return inner if inner == "none" else fields | {"allowed_tools": inner}
    if "tools" in fields:
        tools = [tool for tool in as_objects(fields["tools"]) if may_search or tool != function]
        return fields | {"mode": "auto", "tools": tools} if tools else "none"
    return "auto" if choice in ("required", function) else choice
