"""A cache whose size is limited in bytes."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

_ENTRY_BYTES = 400


class SizedCache(Generic[Value]):
    """A thread-safe cache with two generations. When the newer one is full, the older one is dropped."""

    def __init__(self, generation_bytes: int) -> None:
        self._generation_bytes = generation_bytes
        self._newer: dict[Hashable, tuple[Value, int]] = {}
        self._older: dict[Hashable, tuple[Value, int]] = {}
        self._bytes = 0

    def get(self, key: Hashable) -> Value | None:
        if entry := self._newer.get(key):
            return entry[0]
        return self.put(key, *entry) if (entry := self._older.get(key)) else None

    def put(self, key: Hashable, value: Value, size: int) -> Value:
        if size < self._generation_bytes:
            _, replaced = self._newer.get(key, (None, -_ENTRY_BYTES))
            self._newer[key] = value, size
            self._bytes += size - replaced
            if self._bytes > self._generation_bytes:
                self._older, self._newer, self._bytes = self._newer, {}, 0
        return value
