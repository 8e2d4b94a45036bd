"""Stores each workspace's chain of SDK records, and the systems that those records may name.

A record is stored in its log row, which the ledger covers. The `sdk_records` table is only an index.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, func, or_, select

from counterfoil.ledger.chains import BrokenChain, ChainHead, Link
from counterfoil.ledger.errors import Tampered
from counterfoil.records.record import Record
from counterfoil.store.access.schema import workspaces
from counterfoil.store.codec import CorruptValue
from counterfoil.store.logs.append import append
from counterfoil.store.logs.details import DetailsCodec
from counterfoil.store.logs.filters import Condition, LogFilter
from counterfoil.store.rows import Row, fetch, fetch_among, insert_rows, replace_rows
from counterfoil.store.schema import request_logs, sdk_clients, sdk_records, systems, usage_records

LINK = "sdk_record"  # its key in a record's metadata
BATCH_SIZE = 500

_index, _log, _usage = sdk_records.c, request_logs.c, usage_records.c
_SELECT_LINKS = "SELECT id, request_logs.timestamp_us, details FROM {} JOIN request_logs USING (id)"
_LINKS = select(_index.id, _log.timestamp_us, _log.details).join(request_logs, _log.id == _index.id)


class StoredLink(NamedTuple):
    """An SDK record as stored, with its position in the ledger."""

    position: int  # in the ledger
    timestamp_us: int
    link: Link


@dataclass(frozen=True)
class ChainFilter:
    """The conditions that select SDK records from a chain."""

    start_us: int | None = None
    end_us: int | None = None
    after_seq: int = 0
    policy_tag: str | None = None
    agent: str | None = None
    verdict: str | None = None
    request_id: str | None = None
    text: str | None = None  # in the tag or the agent

    def conditions(self) -> Iterator[Condition]:
        yield _index.seq > self.after_seq
        yield from LogFilter(start_us=self.start_us, end_us=self.end_us).during(_index.timestamp_us)
        for name in ("policy_tag", "agent", "verdict"):
            if value := getattr(self, name):
                yield _index[name] == value
        if self.request_id:
            yield _index.id.in_(select(_usage.id).where(_usage.request_id == self.request_id))
        if self.text:
            yield or_(*(column.icontains(self.text, autoescape=True) for column in _index["policy_tag", "agent"]))


class Chain:
    """Reads, extends and verifies one workspace's chain of SDK records."""

    def __init__(self, connection: Connection, workspace_id: int) -> None:
        self._connection = connection
        self._workspace_id = workspace_id

    @property
    def _in_workspace(self) -> Condition:
        return _index.workspace_id == self._workspace_id

    def newest(self, filters: ChainFilter, limit: int, offset: int = 0) -> list[StoredLink]:
        query = _LINKS.where(self._in_workspace, *filters.conditions()).order_by(_index.seq.desc())
        return self._read(query.limit(limit).offset(offset))

    def last(self) -> StoredLink | None:
        query = _SELECT_LINKS.format("sdk_records") + " WHERE workspace_id = ? ORDER BY seq DESC LIMIT 1"
        return next(iter(_unpacked(fetch(self._connection, query, self._workspace_id))), None)

    def between(self, first: int, last: int) -> list[StoredLink]:
        return self._read(_LINKS.where(self._in_workspace, _index.seq.between(first, last)).order_by(_index.seq))

    def seqs(self, filters: ChainFilter, limit: int) -> Sequence[int]:
        query = select(_index.seq).where(self._in_workspace, *filters.conditions()).order_by(_index.seq)
        return self._connection.scalars(query.limit(limit)).all()

    def counts(self, filters: ChainFilter) -> Sequence[tuple[str, str, int, int]]:
        """Count records and tokens, by tag and verdict."""
        groups = _index["policy_tag", "verdict"]
        query = select(*groups, func.count(), func.sum(_index.token_count)).where(
            self._in_workspace, *filters.conditions()
        )
        return [tuple(row) for row in self._connection.execute(query.group_by(*groups))]

    def by_request_ids(self, request_ids: Collection[str]) -> list[Link]:
        query = _SELECT_LINKS.format("usage_records") + " WHERE request_id IN"
        return [stored.link for stored in _unpacked([*fetch_among(self._connection, query, request_ids)])]

    def highest_seqs(self, client_ids: Collection[str]) -> dict[str, int]:
        query = "SELECT client_id, highest_seq FROM sdk_clients WHERE workspace_id = ? AND client_id IN"
        return dict(fetch_among(self._connection, query, client_ids, self._workspace_id))

    def add(self, records: Sequence[Record], highest_seqs: Mapping[str, int]) -> None:
        """Append records. They must be new, and must have been linked while holding `lock_records`."""
        rows = [
            _index_row(record_id, self._workspace_id, record.timestamp_us, record.metadata[LINK])
            for record_id, record in zip(append(self._connection, records), records, strict=True)
        ]
        insert_rows(self._connection, sdk_records, rows)
        replace_rows(self._connection, sdk_clients, [(self._workspace_id, *each) for each in highest_seqs.items()])

    def check(self, head: ChainHead) -> None:
        """Advance `head` to the end of the chain, or raise `BrokenChain`. The connection must be a snapshot."""
        of_chain = LogFilter({"log_type": "sdk", "workspace_id": self._workspace_id}).kind_ids()
        logged = self._connection.execute(select(func.count()).where(_log.kind_id.in_(of_chain))).scalar_one()
        last_seq = self._connection.scalar(select(func.max(_index.seq)).where(self._in_workspace)) or 0
        while head.seq < max(logged, last_seq):
            try:
                batch = self.between(head.seq + 1, head.seq + BATCH_SIZE)
            except CorruptValue:
                batch = self._read_one(head.seq + 1)
            if not batch:
                raise BrokenChain(head.seq + 1, "is missing")
            for stored in batch:
                head.follow(stored.link)

    def _read_one(self, seq: int) -> list[StoredLink]:
        try:
            return self.between(seq, seq)
        except CorruptValue:
            raise BrokenChain(seq, "is damaged") from None

    def _read(self, query: Select[Any, Any, Any]) -> list[StoredLink]:
        return _unpacked(self._connection.execute(query).all())


def _unpacked(rows: Sequence[Any]) -> list[StoredLink]:
    codec = DetailsCodec()
    return [
        StoredLink(record_id - 1, timestamp_us, codec.details(details).metadata.get(LINK, {}))
        for record_id, timestamp_us, details in rows
    ]


def check_chains(connection: Connection) -> None:
    """Raise `Tampered` unless each workspace's records are one chain, and their index agrees with them."""
    for workspace_id, name in connection.execute(select(workspaces.c.id, workspaces.c.name)).all():
        try:
            Chain(connection, workspace_id).check(ChainHead())
        except BrokenChain as error:
            raise Tampered(f"The SDK records of the workspace `{name}` are not one chain. {error}") from None
    records = select(sdk_records, _usage.workspace_id, _usage.timestamp_us, _log.details).select_from(
        sdk_records.outerjoin(usage_records, _usage.id == _index.id).outerjoin(request_logs, _log.id == _index.id)
    )
    codec = DetailsCodec()
    for *indexed, workspace_id, timestamp_us, details in connection.execute(records.execution_options(yield_per=500)):
        link = details and codec.details(details).metadata.get(LINK)
        if not link or tuple(indexed) != _index_row(indexed[0], workspace_id, timestamp_us, link):
            raise Tampered(f"The row of sdk_records with the id {indexed[0]} does not fit its record.")


def _index_row(record_id: int, workspace_id: int, timestamp_us: int, link: Link) -> Row:
    found_by = link["policy_tag"], link["agent"], link["local_verdict"]["decision"], link["token_count"]
    return record_id, workspace_id, link["seq"], timestamp_us, *found_by


class System(NamedTuple):
    """An application that sends SDK records. It is retired rather than deleted, since old records still name it."""

    id: str
    workspace_id: int
    name: str
    description: str
    created_us: int
    retired_us: int | None = None


def list_systems(connection: Connection, workspace_id: int) -> list[System]:
    query = select(systems).where(systems.c.workspace_id == workspace_id).order_by(systems.c.created_us)
    return [System(*row) for row in connection.execute(query)]


def save_system(connection: Connection, system: System) -> None:
    replace_rows(connection, systems, [tuple(system)])
