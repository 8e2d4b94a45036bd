"""Writes the sidecar's three files. Several processes may share them, and any may be killed at any time."""

import fcntl
import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path

from counterfoil.canonical import canonical
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

USAGE = "proxy_usage.json"
STATS = "proxy_inferences.jsonl"
PAYLOADS = "proxy_inference_payloads.jsonl"

_REMEMBERED_BLOBS = 200_000
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class SidecarFiles:
    """Its methods raise `OSError`."""

    def __init__(self, folder: Path, max_payload_bytes: int) -> None:
        self.folder = folder
        self._max_payload_bytes = max_payload_bytes
        self._defined: OrderedDict[int, None] = OrderedDict()  # hashes, as numbers to spare memory
        folder.mkdir(parents=True, exist_ok=True)
        for name in (STATS, PAYLOADS):
            with self._locked(name):
                pass

    @contextmanager
    def usage(self) -> Iterator[bytes | None]:
        """Gives the snapshot as it is, and keeps other processes from it meanwhile."""
        with self._locked(STATS):
            path = self.folder / USAGE
            yield path.read_bytes() if path.exists() else None

    def replace_usage(self, snapshot: JsonObject) -> None:
        """Call within `usage`."""
        self._replace(self.folder / USAGE, _line(snapshot))

    def shelve_usage(self, run_id: str, snapshot: bytes) -> None:
        """Keeps the snapshot of a run whose folder another run has taken over."""
        self._replace(self._shelf(run_id), snapshot)

    def shelved_usage(self, run_id: str) -> bytes | None:
        return path.read_bytes() if (path := self._shelf(run_id)).exists() else None

    def add_stats(self, stats: JsonObject) -> None:
        with self._locked(STATS) as fd:
            _append(fd, stats)

    def add_payload(self, head: JsonObject, received: object, sent: JsonObject | None, response: object) -> None:
        """`sent` is None if the request was refused before its rewrite. It shares its messages and tools."""
        with self._locked(PAYLOADS) as fd:
            if os.fstat(fd).st_size >= self._max_payload_bytes:
                return _append(fd, head | {"request": None, "response": None, "truncated": True})
            blobs: JsonObject = {}
            hashes = self._hashes(received, blobs) if isinstance(received, dict) else {}
            requests = {"request": received | hashes if isinstance(received, dict) else received}
            if sent is not None:
                rewritten = {name: hashes.get(name, value) for name, value in sent.items()}
                requests = {"request": rewritten, "received_request": requests["request"]}
            _append(fd, head | requests | {"blobs": blobs, "response": response})
        self._defined.update((int(name, 16), None) for name in blobs)
        while len(self._defined) > _REMEMBERED_BLOBS:
            self._defined.popitem(last=False)
        return None

    def _shelf(self, run_id: str) -> Path:
        return self.folder / f".{USAGE}.{blake2b(run_id.encode(), digest_size=8).hexdigest()}"

    def _replace(self, path: Path, content: bytes) -> None:
        unfinished = self.folder / f".{USAGE}.tmp"
        unfinished.write_bytes(content)
        unfinished.replace(path)

    def _hashes(self, request: JsonObject, blobs: JsonObject) -> JsonObject:
        def stored(value: object) -> str:
            name = blake2b(canonical(value), digest_size=16).hexdigest()
            if int(name, 16) not in self._defined:
                blobs[name] = value
            return name

        hashes: JsonObject = {}
        if isinstance(messages := request.get("messages"), list):
            hashes["messages"] = list(map(stored, messages))
        if request.get("tools") is not None:
            hashes["tools"] = stored(request["tools"])
        return hashes

    @contextmanager
    def _locked(self, name: str) -> Iterator[int]:
        fd = os.open(self.folder / name, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield fd
        finally:
            os.close(fd)


def _append(fd: int, value: JsonObject) -> None:
    size = os.fstat(fd).st_size
    is_torn = size and os.pread(fd, 1, size - 1) != b"\n"
    with os.fdopen(fd, "ab", closefd=False) as file:
        file.write(b"\n" * is_torn + _line(value))


def _line(value: JsonObject) -> bytes:
    text = jsontext.dumps(value)
    for raw, escaped in _LINE_BREAKS.items():
        text = text.replace(raw, escaped)  # Python's splitlines, for one, would break the line there
    return text + b"\n"
