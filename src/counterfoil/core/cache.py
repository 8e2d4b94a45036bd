"""A cache whose size is limited in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

_ENTRY_BYTES = 400


class SizedCache(Generic[Value]):
    """A thread-safe cache that drops its least recently used entries.

    It drops them one by one, so that a full cache keeps a steady size. An allocator does not give back a peak.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, tuple[Hashable, Value, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if not (entry := self._entries.get(key)):
                return None
            self._entries.move_to_end(entry[0])  # the stored key is found without comparing its bytes again
            return entry[1]

    def put(self, key: Hashable, value: Value, size: int) -> Value:
        if (size := size + _ENTRY_BYTES) <= self._max_bytes:
            with self._lock:
                if replaced := self._entries.pop(key, None):
                    self._bytes -= replaced[2]
                self._entries[key] = key, value, size
                self._bytes += size
                while self._bytes > self._max_bytes:
                    self._bytes -= self._entries.popitem(last=False)[1][2]
        return value
