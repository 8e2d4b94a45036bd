"""Links batches into a workspace's chain, each whole or not at all."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from msgspec.structs import replace

from counterfoil.clock import now_us
from counterfoil.errors import HttpError
from counterfoil.gateway.visit import Visit
from counterfoil.ids import new_ulid
from counterfoil.ledger.sdk_chain import End, Link, digest
from counterfoil.records.gate import Gate
from counterfoil.records.record import Caller, Labels, Record
from counterfoil.records.sdk_batch import Sent, says_the_same, unsupported
from counterfoil.records.sdk_policy import Verdict
from counterfoil.services.sdk.names import org_id_of, request_id_of
from counterfoil.store.database import Connection
from counterfoil.store.directory import read_directory
from counterfoil.store.sdk_chains import LINK, Chain
from counterfoil.store.settings import read_policy
from counterfoil.store.systems import systems_of
from counterfoil.wire.jsontext import JsonObject


@dataclass(frozen=True)
class Batch:
    visit: Visit
    caller: Caller
    gate: Gate
    records: list[Sent]

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.gate.label(self.visit.labels.correlation_id) or "", self.visit.labels.trace_id)


class Linker:
    """For one transaction, which holds the lock on records."""

    def __init__(self, connection: Connection, workspace_id: int, batches: Sequence[Batch]) -> None:
        self._connection = connection
        self._workspace_id = workspace_id
        self._chain = chain = Chain(connection, workspace_id)
        everything = [sent for batch in batches for sent in batch.records]
        names = {request_id_of(workspace_id, sent["event_id"]) for sent in everything if sent["event_id"]}
        self._by_event_id = {link["event_id"]: link for link in chain.named(names)}
        self._highest = chain.highest_seqs({sent["client_id"] for sent in everything if sent["client_id"]})
        self._policy = read_policy(connection, workspace_id)
        snapshot = self._policy.snapshot()
        self._snapshot = {"policy_snapshot": snapshot, "policy_snapshot_hash": digest(snapshot)}
        self._new: list[Record] = []
        if last := chain.last():
            self._end, self._org_id = End(last.link["seq"], last.link["chain_hash"]), last.link["org_id"]
        else:
            self._end, self._org_id = End(), org_id_of(read_directory(connection).workspaces[workspace_id])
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

    def _sorted_out(self, records: list[Sent]) -> tuple[list[Sent], list[Sent]]:
        """The new and the resent. Every refusal comes from here, before anything has changed."""
        new, resent, in_batch = [], [], dict[str, Sent]()
        for place, sent in enumerate(records):
            event_id = sent["event_id"]
            if earlier := self._by_event_id.get(event_id) or in_batch.get(event_id):
                if not says_the_same(sent, earlier):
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
        return {each.id for each in systems_of(self._connection, self._workspace_id) if each.retired_us is None}

    def _link(self, batch: Batch, sent: Sent, warnings: list[JsonObject]) -> Link:
        metadata = (sent["event_metadata"] or {}) | self._snapshot
        if (client_id := sent["client_id"]) and (received := sent["client_seq"]):
            highest = self._highest.get(client_id, 0)
            if received != highest + 1:
                metadata["client_seq_gap"] = gap = {"expected": highest + 1, "received": received}
                warnings.append({"client_id": client_id, **gap})
            self._highest[client_id] = max(highest, received)
        judged = _with_hash(self._policy.verdict_on(sent))
        link = self._end.extend({**sent, "event_metadata": metadata, "org_id": self._org_id, **judged})
        if sent["event_id"]:
            self._by_event_id[sent["event_id"]] = link
        self._new.append(self._record_of(batch, link))
        return link

    def _record_of(self, batch: Batch, link: Link) -> Record:
        visit, labels = batch.visit, batch.labels
        if session_id := link["event_metadata"].get("session_id"):
            labels = replace(labels, session_id=batch.gate.label(str(session_id)))
        return Record(
            request_id=request_id_of(self._workspace_id, link["event_id"] or new_ulid()),
            timestamp_us=self._timestamp_us,
            log_type="sdk",
            caller=batch.caller,
            labels=labels,
            method=visit.method,
            endpoint=visit.path,
            client_ip=visit.client_ip,
            status_code=202,
            outcome="success",
            metadata={LINK: link},
        )


@cache
def _with_hash(verdict: Verdict) -> JsonObject:
    return {"local_verdict": verdict.shown(), "verdict_hash": digest(verdict.shown())}


def _receipt(link: Link, status: str, *more: str) -> JsonObject:
    return {**{name: link[name] for name in ("event_id", *more, "seq", "chain_hash")}, "status": status}
