"""Writes a call's request in the forms that its span has.

A span holds the whole conversation, most of which the turn before it held too. The body's tree already cuts long lists
into groups, so each group is written once and then remembered by its digest.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from counterfoil.core.cache import SizedCache
from counterfoil.records.blobs import HOLE, Blob, fill, list_parts
from counterfoil.tracing.messages import InputMessage, input_messages
from counterfoil.wire.jsontext import BadJson, JsonObject, as_object, dumps, loads
from counterfoil.wire.registry import get_registry, readable_body
from counterfoil.wire.transcript import request_turns

_PROMPT_FIELDS = ("messages", "input", "prompt")
_SPOKEN_FIELDS = ("system", "instructions", *_PROMPT_FIELDS)
_NOT_PARAMETERS = frozenset({"model", "tools", *_SPOKEN_FIELDS})
_MAX_PARAMETER = 1024  # bytes
_LIST_NAME = re.compile(rb'[{,]\s*"(messages|input|tools)"\s*:\s*\Z')
_CACHE_BYTES = 8 << 20
_BYTES_PER_MESSAGE = 500


class Prompt(NamedTuple):
    """A request as Langfuse's input and parameters, and as OpenTelemetry's messages."""

    input: bytes | None = None
    parameters: JsonObject | None = None
    messages: Sequence[InputMessage] = ()


class _Group(NamedTuple):
    """Some of a list's elements."""

    json: bytes  # without the brackets
    messages: list[InputMessage]


_Lists = dict[str, list[_Group]]  # by the name of the request's field


class PromptWriter:
    """Writes masked requests for spans, and remembers the recent groups of messages and tools."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._groups = SizedCache[_Group](_CACHE_BYTES)

    def write(self, path: str, body: Blob, *, with_messages: bool) -> Prompt:
        """Write a request. A marker that replaces one, such as `_truncated`, is passed on as it is."""
        if body.children and get_registry().protocol_at(path).chat_view is None:
            with suppress(BadJson):  # a list within a list was cut, so the groups are not whole elements
                request, lists = self._read_in_groups(body, with_messages)
                if _prompt_field(as_object(request)):
                    return _written(path, request, lists, with_messages)
        return _written(path, readable_body(path, "request", loads(body.assemble())), {}, with_messages)

    def _read_in_groups(self, body: Blob, with_messages: bool) -> tuple[object, _Lists]:
        """Return a request whose long lists are left empty, and the groups of those lists."""
        lists: _Lists = {}
        values = []
        is_object = body.text.lstrip().startswith(b"{")
        for before, child in zip(body.text.split(HOLE), body.children, strict=False):
            is_cut_list = is_object and child.children and not child.text.lstrip().startswith(b"{")
            if is_cut_list and (found := _LIST_NAME.search(before[-100:])):
                name = found[1].decode()
                lists[name] = list(self._groups_in(child, with_messages and name != "tools", is_whole_list=True))
                values.append(b"[]")
            else:
                values.append(child.assemble())
        return loads(fill(body.text, values)), lists

    def _groups_in(self, blob: Blob, with_messages: bool, *, is_whole_list: bool = False) -> Iterator[_Group]:
        if known := self._groups.get(key := (blob.digest, with_messages)):
            yield known
            return
        parts = list_parts(blob)
        if is_whole_list and isinstance(parts[-1], bytes):
            parts[-1] = parts[-1].rstrip().removesuffix(b"]")
        for part in parts:
            if isinstance(part, Blob):
                yield from self._groups_in(part, with_messages)
            elif part.strip():
                group = _group(part, with_messages)
                yield self._groups.put(key, group, _size(group)) if len(parts) == 1 else group


def _group(text: bytes, with_messages: bool) -> _Group:
    """Write elements that follow an opening bracket or a comma."""
    elements = loads(b"[%b]" % text.lstrip()[1:])
    turns = request_turns({"input": [None, *elements]})  # a list that starts with a number would be read as tokens
    return _Group(dumps(elements)[1:-1], input_messages(turns) if with_messages else [])


def _size(group: _Group) -> int:
    sizes = (len(each.opening) + len(each.parts) + len(each.user_text or "") for each in group.messages)
    return len(group.json) + sum(sizes) + _BYTES_PER_MESSAGE * len(group.messages)


def _prompt_field(fields: JsonObject) -> str | None:
    name = next(filter(fields.__contains__, _PROMPT_FIELDS), None)
    return name if name and fields[name] is not None else None


def _written(path: str, request: object, lists: _Lists, with_messages: bool) -> Prompt:
    fields = as_object(request)
    prompt_field = _prompt_field(fields)
    parameters = {
        name: value
        for name, value in fields.items()
        if name not in _NOT_PARAMETERS and value is not None and len(dumps(value)) <= _MAX_PARAMETER
    }
    messages = []
    for name in filter(fields.__contains__, _SPOKEN_FIELDS) if with_messages else ():
        messages += input_messages(request_turns({name: fields[name]}))
        for group in lists.get(name, ()):
            messages += group.messages
    return Prompt(
        _langfuse_input(path, fields, prompt_field, lists) if prompt_field else dumps(request),
        parameters if prompt_field or "model" in fields else None,
        messages,
    )


def _langfuse_input(path: str, fields: JsonObject, name: str, lists: _Lists) -> bytes:
    prompt = fields[name]
    if isinstance(prompt, str) and get_registry().operation_at(path) == "chat":
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and (system := fields.get("system") or fields.get("instructions")):
        prompt = [{"role": "system", "content": system}, *prompt]
    pieces = _pieces(prompt, lists.get(name))
    if fields.get("tools") or "tools" in lists:
        pieces = [b'{"tools":', *_pieces(fields["tools"], lists.get("tools")), b',"messages":', *pieces, b"}"]
    return b"".join(pieces)


def _pieces(value: object, more: list[_Group] | None) -> list[bytes]:
    """Encode a value, which is a list if there are `more` elements for it."""
    if not more:
        return [dumps(value)]
    pieces = [dumps(value)[:-1], b"," if value else b""]
    for group in more:
        pieces += group.json, b","
    pieces[-1] = b"]"
    return pieces
