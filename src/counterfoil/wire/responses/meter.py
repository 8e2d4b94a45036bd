"""Meters the responses of the Responses API."""

from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text
from counterfoil.wire.meter import Meter, read_cost, read_usage, text_size

CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class ResponsesMeter(Meter):
    """Reads a response object or its events."""

    urgent = (b'"error"', *(f'"{kind}"'.encode() for kind in CLOSING_EVENTS))

    def read_object(self, response: JsonObject) -> None:
        self._read_response(response)
        self.count_output(text_size(response.get("output")))

    def read_event(self, event: JsonObject) -> None:
        kind = as_text(event.get("type"))
        if kind.endswith(".delta"):
            self.count_output(len(as_text(event.get("delta"))))
        elif kind == "response.output_item.done":
            item = as_object(event.get("item"))
            if not self.output_deltas:
                self.count_output(text_size(item))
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
        self.identify(response)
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
        if usage := read_usage(reported, self.profile):
            usage.web_searches = sum(map(_is_billed_search, output)) or None
            self.usage = usage
            self.reported_cost = read_cost(reported, self.profile)


def _is_billed_search(item: JsonObject) -> bool:
    """Return whether an item is a search. Opening a page or finding text in it is not billed as one."""
    return item.get("type") == "web_search_call" and as_object(item.get("action")).get("type", "search") == "search"
