"""OpenAI's image generation and editing."""

from counterfoil.core.usage import Usage
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text
from counterfoil.wire.meter import Meter
from counterfoil.wire.openai_usage import read_cost, read_usage


class ImagesMeter(Meter):
    urgent = (b'.completed"', b'"error"')

    def read_object(self, reply: JsonObject) -> None:
        self._read(reply, images=len(as_objects(reply.get("data"))))

    def read_event(self, event: JsonObject) -> None:
        kind = as_text(event.get("type"))
        if kind.endswith(".completed"):
            self._read(event, images=1)
            self.complete = self.ended = self.usage_is_final = True
        elif kind == "error" or event.get("error"):
            self.failed = True
        else:
            self._count_output(1)

    def estimate(self, prompt_tokens: int, most_output: int | None = None) -> None:
        """Nothing that passes by tells what an unfinished image costs."""

    def _read(self, reply: JsonObject, images: int) -> None:
        self._identify(reply)
        self._count_output(images)
        self.failed = bool(reply.get("error"))
        reported = as_object(reply.get("usage"))
        self.reported_cost = read_cost(reported)
        # Older models are priced by the image and report no tokens.
        self.usage = read_usage(reported) or (Usage() if images else None)
        if self.usage is not None:
            self.usage.images = images
            if self.usage.image_output_tokens is None:
                self.usage.image_output_tokens = self.usage.completion_tokens
