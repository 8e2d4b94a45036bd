"""Appends batches of SDK records to their workspace's hash chain. Each batch is stored completely or not at all."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from msgspec.structs import replace

from counterfoil.access.cache import AccessCache
from counterfoil.budgets.rate_limits import ClusterRateLimiter
from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError
from counterfoil.core.ids import new_ulid
from counterfoil.gateway.request_info import RequestInfo
from counterfoil.ledger.chains import ChainHead, Link, digest
from counterfoil.records.privacy import LivePrivacyFilter, PrivacyFilter
from counterfoil.records.record import Caller, Labels, Record
from counterfoil.records.sdk import SdkFields, Verdict, is_resend, read_batch, unknown_fields, unsupported
from counterfoil.sdk_records.ids import derive_org_id, derive_request_id
from counterfoil.store.access.directory import NO_KEYS, read_access_snapshot
from counterfoil.store.access.settings import read_policy
from counterfoil.store.database import Connection, Database, DataError, lock_records
from counterfoil.store.sdk_records import LINK, Chain, list_systems
from counterfoil.wire.jsontext import JsonObject

_RECORDS_PER_COMMIT = 1000  # or one batch, however long
_LINGER_SECONDS = 0.01
_LABELS = ("agent", "policy_tag", "client_id", "event_metadata")
_LARGE_BODY = 64 << 10

BatchResult = JsonObject | Exception


@dataclass(frozen=True)
class Batch:
    """The records of one ingest request, with its caller."""

    info: RequestInfo
    caller: Caller
    privacy: PrivacyFilter
    records: list[SdkFields]

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.privacy.label(self.info.labels.correlation_id) or "", self.info.labels.trace_id)


class ChainAppender:
    """Extends one workspace's chain within one transaction, which must hold the lock on records."""

    def __init__(self, connection: Connection, workspace_id: int, batches: Sequence[Batch]) -> None:
        self._connection = connection
        self._workspace_id = workspace_id
        self._chain = chain = Chain(connection, workspace_id)
        records = [sent for batch in batches for sent in batch.records]
        names = {derive_request_id(workspace_id, sent["event_id"]) for sent in records if sent["event_id"]}
        self._by_event_id = {link["event_id"]: link for link in chain.by_request_ids(names)}
        self._highest = chain.highest_seqs({sent["client_id"] for sent in records if sent["client_id"]})
        self._policy = read_policy(connection, workspace_id)
        snapshot = self._policy.snapshot()
        self._snapshot = {"policy_snapshot": snapshot, "policy_snapshot_hash": digest(snapshot)}
        self._new: list[Record] = []
        if last := chain.last():
            self._end, self._org_id = ChainHead(last.link["seq"], last.link["chain_hash"]), last.link["org_id"]
        else:
            self._end = ChainHead()
            self._org_id = derive_org_id(read_access_snapshot(connection, NO_KEYS).workspaces[workspace_id])
        # Times never go back, so any range of dates is a contiguous part of the chain.
        self._timestamp_us = max(now_us(), last.timestamp_us if last else 0)

    def add(self, batch: Batch) -> JsonObject:
        """Link a batch into the chain. Return the response, which may be sent only after the commit."""
        new, resent = self._partition(batch.records)
        warnings: list[JsonObject] = []
        accepted = [self._link(batch, sent, warnings) for sent in new]
        duplicates = (self._by_event_id[sent["event_id"]] for sent in resent)
        receipts = [_receipt(link, "duplicate") for link in duplicates]
        receipts += [_receipt(link, "accepted", "client_id", "client_seq") for link in accepted]
        return {"status": "pending", "count": len(receipts), "receipts": receipts, "warnings": warnings}

    def write(self) -> None:
        if self._new:
            self._chain.add(self._new, self._highest)

    def _partition(self, records: list[SdkFields]) -> tuple[list[SdkFields], list[SdkFields]]:
        """Split records into new and resent ones. Every refusal is raised here, before anything has changed."""
        new, resent, in_batch = [], [], dict[str, SdkFields]()
        for index, sent in enumerate(records):
            event_id = sent["event_id"]
            if earlier := self._by_event_id.get(event_id) or in_batch.get(event_id):
                if not is_resend(sent, earlier):
                    message = f"`[{index}].event_id`: {event_id} already names a record with other content."
                    raise HttpError(409, "event_id_taken", message, param=f"[{index}].event_id")
                resent.append(sent)
                continue
            system_id = (sent["event_metadata"] or {}).get("system_id")
            if system_id and system_id not in self._live_systems:
                raise unsupported(index, "system_id", f"{system_id} is no live system of this workspace")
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
        verdict = _with_hash(self._policy.evaluate(sent))
        link = self._end.extend({**sent, "event_metadata": metadata, "org_id": self._org_id, **verdict})
        if sent["event_id"]:
            self._by_event_id[sent["event_id"]] = link
        self._new.append(self._build_record(batch, link))
        return link

    def _build_record(self, batch: Batch, link: Link) -> Record:
        info, labels = batch.info, batch.labels
        if session_id := link["event_metadata"].get("session_id"):
            labels = replace(labels, session_id=batch.privacy.label(str(session_id)))
        return Record(
            request_id=derive_request_id(self._workspace_id, link["event_id"] or new_ulid()),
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


class BatchIngester:
    """Stores batches with group commit: those that arrive during one commit share the next."""

    def __init__(
        self, database: Database, access_cache: AccessCache, rates: ClusterRateLimiter, privacy: LivePrivacyFilter
    ) -> None:
        self._database = database
        self._access_cache = access_cache
        self._privacy = privacy
        self._rates = rates  # separate from the limiter of model calls, so that neither crowds out the other
        self._waiting: deque[tuple[Batch, asyncio.Future[BatchResult]]] = deque()
        self._committing: asyncio.Task[None] | None = None
        self._senders = 0  # how many were active during the last commit

    async def ingest(self, info: RequestInfo, caller: Caller, body: bytes) -> JsonObject:
        """Validate and store a batch, and return its receipts after the commit."""
        principal = self._access_cache.principals.by_key_id.get(caller.key_id)
        if principal and principal.key.rate_limit_rpm:
            await self._rates.admit(caller.key_id, principal.key.rate_limit_rpm)
        privacy = self._privacy.current.with_secrets(*info.credentials())
        body = privacy.without_secrets(body)
        records, ignored = (
            await asyncio.to_thread(_read, body, privacy) if len(body) > _LARGE_BODY else _read(body, privacy)
        )
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((Batch(info, caller, privacy, records), future))
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit_all())
        result: BatchResult = await asyncio.shield(future)
        if isinstance(result, Exception):
            raise result
        return result | {"ignored_fields": ignored} if ignored else result

    async def _commit_all(self) -> None:
        while self._waiting:
            await self._linger()
            group, records = [], 0
            while self._waiting and records < _RECORDS_PER_COMMIT:
                group.append(self._waiting.popleft())
                records += len(group[-1][0].records)
            results = await self._database.threads.run(self._commit_isolating_errors, [batch for batch, _ in group])
            for (_, future), result in zip(group, results, strict=True):
                future.set_result(result)
            self._senders = len(group) + len(self._waiting)

    async def _linger(self) -> None:
        """Wait briefly for more batches. Busy senders return at once, and a commit costs as much as thirty records."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while len(self._waiting) < self._senders and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _commit_isolating_errors(self, batches: Sequence[Batch]) -> list[BatchResult]:
        try:
            return self._commit(batches)
        except DataError as error:
            return [error] if len(batches) == 1 else [self._commit_isolating_errors([batch])[0] for batch in batches]
        except Exception as error:  # noqa: BLE001 - each request raises it
            return [error] * len(batches)

    def _commit(self, batches: Sequence[Batch]) -> list[BatchResult]:
        by_workspace = defaultdict(list)
        for batch in batches:
            by_workspace[batch.caller.workspace_id].append(batch)
        results: list[BatchResult] = []
        with self._database.write() as connection:
            lock_records(connection)
            appenders = {
                workspace_id: ChainAppender(connection, workspace_id, group)
                for workspace_id, group in by_workspace.items()
            }
            for batch in batches:
                try:
                    results.append(appenders[batch.caller.workspace_id].add(batch))
                except HttpError as error:
                    results.append(error)
            for appender in appenders.values():
                appender.write()
        return results


def _read(body: bytes, privacy: PrivacyFilter) -> tuple[list[SdkFields], list[str]]:
    mask = cache(privacy.text)  # the records of a batch repeat their labels
    records = [sent | {name: _masked(sent[name], mask) for name in _LABELS} for sent in read_batch(body)]
    return records, unknown_fields(body)


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _masked(each, mask) for name, each in value.items()}
    if isinstance(value, list):
        return [_masked(each, mask) for each in value]
    return mask(value) if isinstance(value, str) else value
