"""Links batches into a workspace's chain, each whole or not at all.

Takes in batches. Those that arrive during one commit share the next, which is what makes ingest quick.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from msgspec.structs import replace

from counterfoil.access.cache import AccessCache
from counterfoil.budgets.rate_limits import ClusterRateLimiter
from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError
from counterfoil.core.ids import new_ulid
from counterfoil.gateway.visit import RequestInfo
from counterfoil.ledger.sdk_chain import ChainHead, Link, digest
from counterfoil.records.privacy import LivePrivacyFilter, PrivacyFilter
from counterfoil.records.record import Caller, Labels, Record
from counterfoil.records.sdk_batch import SdkFields, is_resend, read_batch, unsupported
from counterfoil.records.sdk_policy import Verdict
from counterfoil.sdk_records.service import org_id_of, request_id_of
from counterfoil.store.access.directory import read_access_snapshot
from counterfoil.store.access.settings import read_policy
from counterfoil.store.database import Connection, Database, DataError, lock_records
from counterfoil.store.sdk_records import LINK, Chain, list_systems
from counterfoil.wire.jsontext import JsonObject


@dataclass(frozen=True)
class Batch:
    info: RequestInfo
    caller: Caller
    privacy: PrivacyFilter
    records: list[SdkFields]

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.privacy.label(self.info.labels.correlation_id) or "", self.info.labels.trace_id)


class ChainAppender:
    """For one transaction, which holds the lock on records."""

    def __init__(self, connection: Connection, workspace_id: int, batches: Sequence[Batch]) -> None:
        self._connection = connection
        self._workspace_id = workspace_id
        self._chain = chain = Chain(connection, workspace_id)
        everything = [sent for batch in batches for sent in batch.records]
        names = {request_id_of(workspace_id, sent["event_id"]) for sent in everything if sent["event_id"]}
        self._by_event_id = {link["event_id"]: link for link in chain.by_request_ids(names)}
        self._highest = chain.highest_seqs({sent["client_id"] for sent in everything if sent["client_id"]})
        self._policy = read_policy(connection, workspace_id)
        snapshot = self._policy.snapshot()
        self._snapshot = {"policy_snapshot": snapshot, "policy_snapshot_hash": digest(snapshot)}
        self._new: list[Record] = []
        if last := chain.last():
            self._end, self._org_id = ChainHead(last.link["seq"], last.link["chain_hash"]), last.link["org_id"]
        else:
            self._end, self._org_id = ChainHead(), org_id_of(read_access_snapshot(connection).workspaces[workspace_id])
        # Times never go back, so any range of dates is one stretch of the chain.
        self._timestamp_us = max(now_us(), last.timestamp_us if last else 0)

    def take(self, batch: Batch) -> JsonObject:
        """Gives the answer that may be sent after the commit."""
        new, resent = self._sorted_out(batch.records)
        warnings: list[JsonObject] = []
        accepted = [self._link(batch, sent, warnings) for sent in new]
        duplicates = (self._by_event_id[sent["event_id"]] for sent in resent)
        receipts = [
            *(_receipt(link, "duplicate") for link in duplicates),
            *(_receipt(link, "accepted", "client_id", "client_seq") for link in accepted),
        ]
        return {"status": "pending", "count": len(receipts), "receipts": receipts, "warnings": warnings}

    def write(self) -> None:
        if self._new:
            self._chain.add(self._new, self._highest)

    def _sorted_out(self, records: list[SdkFields]) -> tuple[list[SdkFields], list[SdkFields]]:
        """The new and the resent. Every refusal comes from here, before anything has changed."""
        new, resent, in_batch = [], [], dict[str, SdkFields]()
        for place, sent in enumerate(records):
            event_id = sent["event_id"]
            if earlier := self._by_event_id.get(event_id) or in_batch.get(event_id):
                if not is_resend(sent, earlier):
                    message = f"`[{place}].event_id`: {event_id} already names a record with other content."
                    raise HttpError(409, "event_id_taken", message, param=f"[{place}].event_id")
                resent.append(sent)
                continue
            system_id = (sent["event_metadata"] or {}).get("system_id")
            if system_id and system_id not in self._live_systems:
                raise unsupported(place, "system_id", f"{system_id} is no live system of this workspace")
            new.append(sent)
            if event_id:
                in_batch[event_id] = sent
        return new, resent

    @cached_property
    def _live_systems(self) -> set[str]:
        return {each.id for each in list_systems(self._connection, self._workspace_id) if each.retired_us is None}

    def _link(self, batch: Batch, sent: SdkFields, warnings: list[JsonObject]) -> Link:
        metadata = (sent["event_metadata"] or {}) | self._snapshot
        if (client_id := sent["client_id"]) and (received := sent["client_seq"]):
            highest = self._highest.get(client_id, 0)
            if received != highest + 1:
                metadata["client_seq_gap"] = gap = {"expected": highest + 1, "received": received}
                warnings.append({"client_id": client_id, **gap})
            self._highest[client_id] = max(highest, received)
        judged = _with_hash(self._policy.evaluate(sent))
        link = self._end.extend({**sent, "event_metadata": metadata, "org_id": self._org_id, **judged})
        if sent["event_id"]:
            self._by_event_id[sent["event_id"]] = link
        self._new.append(self._record_of(batch, link))
        return link

    def _record_of(self, batch: Batch, link: Link) -> Record:
        info, labels = batch.info, batch.labels
        if session_id := link["event_metadata"].get("session_id"):
            labels = replace(labels, session_id=batch.privacy.label(str(session_id)))
        return Record(
            request_id=request_id_of(self._workspace_id, link["event_id"] or new_ulid()),
            timestamp_us=self._timestamp_us,
            log_type="sdk",
            caller=batch.caller,
            labels=labels,
            method=info.method,
            endpoint=info.path,
            client_ip=info.client_ip,
            status_code=202,
            outcome="success",
            metadata={LINK: link},
        )


@cache
def _with_hash(verdict: Verdict) -> JsonObject:
    return {"local_verdict": verdict.as_json(), "verdict_hash": digest(verdict.as_json())}


def _receipt(link: Link, status: str, *more: str) -> JsonObject:
    return {**{name: link[name] for name in ("event_id", *more, "seq", "chain_hash")}, "status": status}


Answer = JsonObject | Exception

_RECORDS_PER_COMMIT = 1000  # or one batch, however long
_LINGER_SECONDS = 0.01
_LARGE_BODY = 64 << 10


class BatchIngester:
    def __init__(
        self, database: Database, access_cache: AccessCache, rates: ClusterRateLimiter, privacy: LivePrivacyFilter
    ) -> None:
        self._database = database
        self._access_cache = access_cache
        self._privacy = privacy
        self._rates = rates  # apart from that of model calls, so that neither crowds out the other
        self._waiting: deque[tuple[Batch, asyncio.Future[Answer]]] = deque()
        self._committing: asyncio.Task[None] | None = None
        self._senders = 0  # that were at work during the last commit

    async def ingest(self, info: RequestInfo, caller: Caller, body: bytes) -> JsonObject:
        """Returns after the commit."""
        principal = self._access_cache.principals.by_key_id.get(caller.key_id)
        if principal and principal.key.rate_limit_rpm:
            await self._rates.admit(caller.key_id, principal.key.rate_limit_rpm)
        privacy = self._privacy.current.with_secrets(*info.credentials())
        body = privacy.without_secrets(body)
        records = await asyncio.to_thread(read_batch, body) if len(body) > _LARGE_BODY else read_batch(body)
        answered = asyncio.get_running_loop().create_future()
        self._waiting.append((Batch(info, caller, privacy, records), answered))
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit_all())
        answer: Answer = await asyncio.shield(answered)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _commit_all(self) -> None:
        while self._waiting:
            await self._linger()
            group, records = [], 0
            while self._waiting and records < _RECORDS_PER_COMMIT:
                group.append(self._waiting.popleft())
                records += len(group[-1][0].records)
            answers = await asyncio.to_thread(self._answers_to, [batch for batch, _ in group])
            for (_, answered), answer in zip(group, answers, strict=True):
                answered.set_result(answer)
            self._senders = len(group) + len(self._waiting)

    async def _linger(self) -> None:
        """Senders with a backlog come straight back, and a commit costs as much as thirty records."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while len(self._waiting) < self._senders and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _answers_to(self, batches: Sequence[Batch]) -> list[Answer]:
        try:
            return self._commit(batches)
        except DataError as error:
            return [error] if len(batches) == 1 else [self._answers_to([batch])[0] for batch in batches]
        except Exception as error:  # noqa: BLE001 - each request raises it
            return [error] * len(batches)

    def _commit(self, batches: Sequence[Batch]) -> list[Answer]:
        by_workspace = defaultdict(list)
        for batch in batches:
            by_workspace[batch.caller.workspace_id].append(batch)
        answers: list[Answer] = []
        with self._database.write() as connection:
            lock_records(connection)
            linkers = {
                workspace_id: ChainAppender(connection, workspace_id, its) for workspace_id, its in by_workspace.items()
            }
            for batch in batches:
                try:
                    answers.append(linkers[batch.caller.workspace_id].take(batch))
                except HttpError as refusal:
                    answers.append(refusal)
            for linker in linkers.values():
                linker.write()
        return answers
