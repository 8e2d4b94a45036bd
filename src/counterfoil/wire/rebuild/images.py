"""Image events to an images response. Partial images are previews, and are left out."""

from counterfoil.wire.jsontext import JsonObject, as_text, without


class ImagesRebuilder:
    def __init__(self) -> None:
        self._reply: JsonObject | None = None

    def add(self, event: JsonObject) -> None:
        if as_text(event.get("type")).endswith(".completed"):
            rest = without(event, "type", "created_at", "b64_json")
            self._reply = {"created": event.get("created_at"), "data": [{"b64_json": event.get("b64_json")}], **rest}
        elif event.get("error"):
            self._reply = {"error": event["error"]}

    def result(self) -> JsonObject | None:
        return self._reply
