"""The sinks of `counterfoil record` and `counterfoil replay`."""

import logging
import os
from pathlib import Path

from msgspec.structs import replace

from counterfoil.core.errors import ConfigError, HttpError
from counterfoil.formats.recording import RecordingWriter, is_recording
from counterfoil.gateway.ports import Sink
from counterfoil.records.record import Record
from counterfoil.replay.upstream import ReplayUpstream

logger = logging.getLogger(__name__)


class RecordingSink:
    """Writes each call to a recording before the command has its last byte, or only to memory if `path` is None.

    An existing file is replaced only once a provider has answered a new call.
    """

    def __init__(self, path: Path | None, *, is_masked: bool = False) -> None:
        self.path = path
        self.records: list[Record] = []  # without their bodies
        self.failure: str | None = None
        self._writer = RecordingWriter(is_masked=is_masked)
        self._unfinished: Path | None = None
        if path is None:
            return
        try:
            if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_recording(path))):
                raise ConfigError(f"{path}: already exists, and is not a recording. Choose another --out.")
            self._unfinished = path.with_name(f".{path.name}.{os.getpid()}")
            self._file = self._unfinished.open("wb", buffering=0)
            self._file.write(self._writer.header)
        except OSError as error:
            raise ConfigError(f"{path}: cannot be written: {error.strerror}") from None

    def check_room(self) -> None:
        if self.failure:
            raise HttpError(503, "cannot_record", "The recording cannot be written, so no more calls are made.")

    def begin(self, record: Record, room: int) -> None:
        self.check_room()

    def end(self, record: Record) -> None:
        self.records.append(replace(record, bodies=None, request_headers={}, response_headers={}))
        if self.path and not self.failure:
            is_new_response = bool(record.model and record.outcome == "success" and "replayed" not in record.metadata)
            self._write(self._writer.call(record), publish=is_new_response or not self.path.exists())

    def close(self, *, has_run: bool) -> bool:
        """Finish the recording, and return whether the file was written."""
        if self.path is None:
            return False
        if not self.failure:
            self._write(self._writer.end(), publish=has_run and not self.path.exists())
        self._file.close()
        if self._unfinished:
            self._unfinished.unlink(missing_ok=True)
        return self._unfinished is None

    def _write(self, line: bytes, *, publish: bool) -> None:
        assert self.path is not None
        size = self._file.tell()
        try:
            while line:
                line = line[self._file.write(line) :]
            if publish and self._unfinished:
                self._unfinished.replace(self.path)
                self._unfinished = None
        except OSError as error:
            self.failure = f"{self.path}: cannot be written: {error.strerror}. Later calls are missing from it."
            logger.error(self.failure)
            self._file.truncate(size)  # what is there stays readable


class ReplaySink:
    """Marks a replayed call, and gives it its original duration and cost, before it reaches another sink."""

    def __init__(self, sink: Sink, upstream: ReplayUpstream) -> None:
        self._sink = sink
        self._upstream = upstream

    def check_room(self) -> None:
        self._sink.check_room()

    def begin(self, record: Record, room: int) -> None:
        self._sink.begin(record, room)

    def end(self, record: Record) -> None:
        if recorded := self._upstream.matched.pop(record.request_id, None):
            record = replace(
                recorded.record,
                timestamp_us=record.timestamp_us,
                bodies=record.bodies,
                response_headers=record.response_headers,
                metadata=recorded.record.metadata | record.metadata,
            )
        if recorded or not self._upstream.has_gone_live:
            record.metadata["replayed"] = True
        self._sink.end(record)
