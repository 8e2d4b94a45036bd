"""A workspace's chain of SDK records.

Each record is in its log row, which the ledger covers. `sdk_records` only finds it there.

The systems that SDK records may name. One is retired and never deleted, since old records still name it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, func, or_, select

from counterfoil.ledger.errors import Tampered
from counterfoil.ledger.sdk_chain import BrokenChain, ChainHead, Link
from counterfoil.records.record import Record
from counterfoil.store.codec import CorruptValue
from counterfoil.store.logs.append import append
from counterfoil.store.logs.details import DetailsCodec
from counterfoil.store.logs.filters import Condition, LogFilter
from counterfoil.store.rows import fetch, fetch_among, insert_rows, replace_rows
from counterfoil.store.schema import request_logs, sdk_clients, sdk_records, systems, usage_records, workspaces

LINK = "sdk_record"  # its key in a record's metadata
BATCH_SIZE = 500

_index, _log, _usage = sdk_records.c, request_logs.c, usage_records.c
_KEPT = "SELECT id, request_logs.timestamp_us, details FROM {} JOIN request_logs USING (id)"
_LINKS = select(_index.id, _log.timestamp_us, _log.details).join(request_logs, _log.id == _index.id)


class StoredLink(NamedTuple):
    position: int  # in the ledger
    timestamp_us: int
    link: Link


@dataclass(frozen=True)
class ChainFilter:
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
    def __init__(self, connection: Connection, workspace_id: int) -> None:
        self._connection = connection
        self._workspace_id = workspace_id

    @property
    def _is_its(self) -> Condition:
        return _index.workspace_id == self._workspace_id

    def newest(self, wanted: ChainFilter, limit: int, offset: int = 0) -> list[StoredLink]:
        query = _LINKS.where(self._is_its, *wanted.conditions()).order_by(_index.seq.desc())
        return self._read(query.limit(limit).offset(offset))

    def last(self) -> StoredLink | None:
        query = _KEPT.format("sdk_records") + " WHERE workspace_id = ? ORDER BY seq DESC LIMIT 1"
        return next(iter(_unpacked(fetch(self._connection, query, self._workspace_id))), None)

    def between(self, first: int, last: int) -> list[StoredLink]:
        return self._read(_LINKS.where(self._is_its, _index.seq.between(first, last)).order_by(_index.seq))

    def seqs(self, wanted: ChainFilter, limit: int) -> Sequence[int]:
        query = select(_index.seq).where(self._is_its, *wanted.conditions()).order_by(_index.seq)
        return self._connection.scalars(query.limit(limit)).all()

    def counts(self, wanted: ChainFilter) -> Sequence[tuple[str, str, int, int]]:
        """Records and tokens, by tag and verdict."""
        groups = _index["policy_tag", "verdict"]
        query = select(*groups, func.count(), func.sum(_index.token_count)).where(self._is_its, *wanted.conditions())
        return [tuple(row) for row in self._connection.execute(query.group_by(*groups))]

    def by_request_ids(self, request_ids: Collection[str]) -> list[Link]:
        query = _KEPT.format("usage_records") + " WHERE request_id IN"
        return [kept.link for kept in _unpacked([*fetch_among(self._connection, query, request_ids)])]

    def highest_seqs(self, client_ids: Collection[str]) -> dict[str, int]:
        query = "SELECT client_id, highest_seq FROM sdk_clients WHERE workspace_id = ? AND client_id IN"
        return dict(fetch_among(self._connection, query, client_ids, self._workspace_id))

    def add(self, records: Sequence[Record], highest_seqs: Mapping[str, int]) -> None:
        """They must be new, and linked under the lock on records."""
        rows = []
        for record_id, record in zip(append(self._connection, records), records, strict=True):
            link = record.metadata[LINK]
            found_by = link["policy_tag"], link["agent"], link["local_verdict"]["decision"], link["token_count"]
            rows.append((record_id, self._workspace_id, link["seq"], record.timestamp_us, *found_by))
        insert_rows(self._connection, sdk_records, rows)
        replace_rows(self._connection, sdk_clients, [(self._workspace_id, *each) for each in highest_seqs.items()])

    def check(self, end: ChainHead) -> None:
        """Moves `end` as far as the chain holds. The connection must be a snapshot."""
        of_chain = LogFilter({"log_type": "sdk", "workspace_id": self._workspace_id}).kind_ids()
        logged = self._connection.execute(select(func.count()).where(_log.kind_id.in_(of_chain))).scalar_one()
        last_seq = self._connection.scalar(select(func.max(_index.seq)).where(self._is_its)) or 0
        while end.seq < max(logged, last_seq):
            try:
                lot = self.between(end.seq + 1, end.seq + BATCH_SIZE)
            except CorruptValue:
                lot = self._one_by_one(end.seq + 1)
            if not lot:
                raise BrokenChain(end.seq + 1, "is missing")
            for kept in lot:
                end.follow(kept.link)

    def _one_by_one(self, seq: int) -> list[StoredLink]:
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
    for workspace_id, name in connection.execute(select(workspaces.c.id, workspaces.c.name)).all():
        try:
            Chain(connection, workspace_id).check(ChainHead())
        except BrokenChain as error:
            raise Tampered(f"The SDK records of the workspace `{name}` are not one chain. {error}") from None


class System(NamedTuple):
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
