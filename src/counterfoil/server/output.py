"""The server's own log, on standard error."""

import logging

from counterfoil.errors import stack_trace

# The pipeline leaves a broken stream unfinished on purpose, and answers WebSocket requests itself.
_EXPECTED = ("ASGI callable returned without completing", "Unsupported upgrade request", "No supported WebSocket")


class _Formatter(logging.Formatter):
    def formatException(self, exception: tuple[object, BaseException | None, object]) -> str:
        return stack_trace(exception[1]) if exception[1] else ""


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(lambda record: not str(record.msg).startswith(_EXPECTED))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
