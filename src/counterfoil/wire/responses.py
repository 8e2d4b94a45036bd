"""OpenAI's Responses."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text
from counterfoil.wire.meter import Meter, text_size
from counterfoil.wire.openai_usage import read_cost, read_usage
from counterfoil.wire.request import ModelRequest, read_value

CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class ResponsesMeter(Meter):
    urgent = (b'"error"', *(f'"{kind}"'.encode() for kind in CLOSING_EVENTS))

    def read_object(self, reply: JsonObject) -> None:
        self._read_response(reply)
        self._count_output(text_size(reply.get("output")))

    def read_event(self, event: JsonObject) -> None:
        kind = as_text(event.get("type"))
        if kind.endswith(".delta"):
            self._count_output(len(as_text(event.get("delta"))))
        elif kind == "response.output_item.done":
            item = as_object(event.get("item"))
            if not self.output_deltas:
                self._count_output(text_size(item))
        elif kind == "error" or (not kind and event.get("error")):
            self.failed = True
        elif "response" in event:
            self._read_response(as_object(event["response"]))
        if kind in CLOSING_EVENTS:
            self.complete = self.ended = True
            self.in_background = False
            self.usage_is_final = self.usage is not None
            self.failed |= kind == "response.failed"

    def _read_response(self, response: JsonObject) -> None:
        self._identify(response)
        status = response.get("status")
        self.failed |= bool(response.get("error")) or status == "failed"
        self.in_background = status in ("queued", "in_progress") and (
            response.get("background") is True or status == "queued"
        )
        self.is_settled = status in ("completed", "incomplete", "failed", "cancelled")
        output = as_objects(response.get("output"))
        self.item_ids = [item_id for item in output if (item_id := as_text(item.get("id")))]
        self.has_uncounted_work = any(item.get("type") == "image_generation_call" for item in output)
        reported = as_object(response.get("usage"))
        if usage := read_usage(reported):
            usage.web_searches = sum(map(_is_billed_search, output)) or None
            self.usage = usage
            self.reported_cost = read_cost(reported)


def _is_billed_search(item: JsonObject) -> bool:
    """Opening a page or finding text in it is no search."""
    return item.get("type") == "web_search_call" and as_object(item.get("action")).get("type", "search") == "search"


class Reference(NamedTuple):
    """Something stored at the provider that a request wants to read."""

    id: str
    must_be_own: bool  # if not, it is enough that it is nobody else's


class _InputItem(msgspec.Struct):
    id: object = None
    type: object = None
    role: object = None
    content: msgspec.Raw = msgspec.Raw(b"null")


_decode_input = msgspec.json.Decoder(list[_InputItem] | str | None).decode


def references(request: ModelRequest) -> list[Reference]:
    """By every reading of the request: parsers differ on repeated names, and some ignore their case."""
    found = []
    for name, value in jsontext.all_members(request.body, request.members):
        match name.casefold():
            case "previous_response_id":
                found.append(Reference(as_text(read_value(value)), must_be_own=True))
            case "conversation":
                found.append(Reference(_conversation_id(read_value(value)), must_be_own=False))
            case "input":
                found += _item_references(value)
    return [reference for reference in found if reference.id]


def _item_references(items: msgspec.Raw) -> Iterator[Reference]:
    for item in _input_items(items):
        if not isinstance(item.id, str):
            continue
        if item.type == "item_reference" or (item.type is None and item.role is None):
            yield Reference(item.id, must_be_own=True)
        elif item.type == "reasoning" or (item.type in ("message", None) and len(item.content) <= len("null")):
            yield Reference(item.id, must_be_own=False)  # the provider may look its content up by id


def conversation_of(request: ModelRequest) -> str:
    return _conversation_id(request.get("conversation"))


def _conversation_id(conversation: object) -> str:
    return as_text(conversation.get("id") if isinstance(conversation, dict) else conversation)


def _input_items(value: msgspec.Raw) -> list[_InputItem]:
    try:
        items = _decode_input(value)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        # An odd item must not hide the references beside it.
        loaded = read_value(value)
        items = as_objects(loaded if isinstance(loaded, list) else [loaded])
        return [_InputItem(item.get("id"), item.get("type"), item.get("role")) for item in items]
    return items if isinstance(items, list) else []
