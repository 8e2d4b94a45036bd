"""The sink of a replay. A replayed call is marked, and keeps the duration and the cost that it first had."""

from msgspec.structs import replace

from counterfoil.gateway.ports import Sink
from counterfoil.records.record import Record
from counterfoil.replay.player import Player


class ReplaySink:
    def __init__(self, sink: Sink, player: Player) -> None:
        self._sink = sink
        self._player = player

    def check_room(self) -> None:
        self._sink.check_room()

    def begin(self, record: Record, room: int) -> None:
        self._sink.begin(record, room)

    def end(self, record: Record) -> None:
        if recorded := self._player.cued.pop(record.request_id, None):
            record = replace(
                recorded.record,
                timestamp_us=record.timestamp_us,
                bodies=record.bodies,
                response_headers=record.response_headers,
                metadata=recorded.record.metadata | record.metadata,
            )
        if recorded or not self._player.has_gone_live:
            record.metadata["replayed"] = True
        self._sink.end(record)
