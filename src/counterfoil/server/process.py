"""Sets up a server process: its memory, its own log on standard error, and a graceful shutdown.

This is apart from `listener` so that a worker need not import uvicorn.
"""

import asyncio
import ctypes
import gc
import itertools
import json
import logging
import re
import signal
from collections.abc import Callable, Mapping
from contextvars import ContextVar

from counterfoil.core.clock import to_datetime
from counterfoil.core.errors import stack_trace

# Returns the ids of the request that this task or thread is serving.
serving: ContextVar[Callable[[], Mapping[str, str]]] = ContextVar("serving", default=dict)

# The pipeline leaves a broken stream unfinished on purpose, and answers WebSocket requests itself.
_EXPECTED = ("ASGI callable returned without completing", "Unsupported upgrade request", "No supported WebSocket")
_FIELDS = ("correlation_id", "job_id", "request_id", "otel_trace_id", "method", "route", "status", "duration_ms")
_PLAIN = re.compile(r"[\w./:{}-]+", re.ASCII)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # of glibc
_COLLECT_SECONDS = 30
_FULL_COLLECTION_EVERY = 20

SHORT_GRACE_SECONDS = 3
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
FORCE_SIGNAL = signal.SIGUSR1


def tune_allocator() -> None:
    """Have glibc give large freed blocks back, and use one heap for the threads that start from now on.

    With a heap for each thread, what one thread frees is of no use to the others, and each heap stays at its own peak.
    Python's threads take turns anyway.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)
        mallopt(_M_ARENA_MAX, 1)


async def keep_collecting_garbage() -> None:
    """Free reference cycles by the clock. Calls leave so few that Python's own trigger can be an hour away."""
    for turn in itertools.count(1):
        await asyncio.sleep(_COLLECT_SECONDS)
        gc.collect(1 if turn % _FULL_COLLECTION_EVERY else 2)


def start_logging(log_format: str = "text", level: str | None = None) -> None:
    """Configure logging. If `level` is None, log warnings and the progress of jobs."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    handler.addFilter(lambda record: not str(record.msg).startswith(_EXPECTED))
    # Libraries never go below warnings: there they print queries and URLs, which hold content and secrets.
    logging.basicConfig(level=logging.ERROR if level == "error" else logging.WARNING, handlers=[handler])
    logging.getLogger("counterfoil").setLevel((level or "warning").upper())
    logging.getLogger("counterfoil.runs").setLevel((level or "info").upper())
    logging.captureWarnings(log_format == "json")


class _Text(logging.Formatter):
    """A text format that indents continuation lines and escapes control characters, so no line can be forged."""

    def format(self, record: logging.LogRecord) -> str:
        first, *more = map(_printable, "\n".join(filter(None, (record.getMessage(), _stack(record)))).split("\n"))
        fields = (f"{name}={_quoted(str(value))}" for name, value in _fields(record).items())
        return "\n  | ".join([" ".join([self.formatTime(record), record.levelname, first, *fields]), *more])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": f"{to_datetime(int(record.created * 1e6)):%Y-%m-%dT%H:%M:%S.%fZ}",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        return json.dumps(line | {"stack": stack} if (stack := _stack(record)) else line, default=str)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    known = {**serving.get()(), **vars(record)}
    return {name: known[name] for name in _FIELDS if known.get(name) is not None}


def _stack(record: logging.LogRecord) -> str:
    return stack_trace(record.exc_info[1]) if record.exc_info and record.exc_info[1] else ""


def _quoted(value: str) -> str:
    return value if _PLAIN.fullmatch(value) else _printable(json.dumps(value, ensure_ascii=False))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


class Shutdown:
    """The state of a shutdown. The first signal lets open calls finish, and the second cancels them."""

    def __init__(self, grace_seconds: float = SHORT_GRACE_SECONDS) -> None:
        self.grace_seconds = grace_seconds
        self.requested = asyncio.Event()
        self.is_forced = False

    def handle_signals(self, *, is_supervised: bool = False) -> None:
        """Install signal handlers. A supervised worker gets each Ctrl-C twice, so its supervisor counts them."""
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self.requested.set if is_supervised else self._count_signal)
        if is_supervised:
            loop.add_signal_handler(FORCE_SIGNAL, self._force)

    def _count_signal(self) -> None:
        self.is_forced = self.requested.is_set()
        self.requested.set()

    def _force(self) -> None:
        self.is_forced = True
        self.requested.set()

    async def greet_and_wait(self, greeting: str) -> None:
        self.handle_signals()
        print(greeting, flush=True)
        await self.requested.wait()
