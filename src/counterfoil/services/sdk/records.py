"""Reading a workspace's chain, and checking it."""

from collections import Counter
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from counterfoil import __version__
from counterfoil.clock import to_datetime
from counterfoil.errors import HttpError
from counterfoil.ledger.sdk_chain import Broken, End
from counterfoil.records.sdk_batch import UUID_TEXT
from counterfoil.records.sdk_policy import Decision
from counterfoil.services.desk import Desk
from counterfoil.services.log_query import PageSize, Text, moments
from counterfoil.services.sdk.names import InWorkspace, org_id_of, request_id_of
from counterfoil.store.sdk_chains import Chain, Kept, Wanted
from counterfoil.wire.jsontext import JsonObject


class RecordQuery(InWorkspace):
    page: Annotated[int, Field(ge=1, le=10**9)] = 1
    limit: PageSize = 50
    q: Annotated[Text | None, Field(description="An event id, or a part of a tag or an agent.")] = None
    policy_tag: Text | None = None
    agent: Text | None = None
    verdict: Decision | Literal[""] | None = None
    since: Text | None = None
    until: Text | None = None


class SdkRecordService:
    def __init__(self, desk: Desk, where: InWorkspace) -> None:
        self._database = desk.database
        self._workspace = where.chosen(desk)

    def listing(self, query: RecordQuery) -> JsonObject:
        start_us, end_us = moments(since=query.since, until=query.until)
        wanted = Wanted(start_us, end_us, 0, query.policy_tag, query.agent, query.verdict, text=query.q)
        if query.q and UUID_TEXT.fullmatch(query.q.lower()):
            wanted = replace(wanted, text=None, request_id=request_id_of(self._workspace.id, query.q.lower()))
        with self._database.snapshot() as connection:
            chain = Chain(connection, self._workspace.id)
            found = chain.newest(wanted, query.limit, (query.page - 1) * query.limit)
            total = sum(records for _, _, records, _ in chain.tally(wanted))
        return {"items": list(map(shown, found)), "total": total, "page": query.page, "limit": query.limit}

    def one(self, seq: str) -> JsonObject:
        with self._database.read() as connection:
            if seq.isdecimal() and len(seq) < 19:
                for kept in Chain(connection, self._workspace.id).between(int(seq), int(seq)):
                    return shown(kept)
        raise HttpError(404, "record_not_found", "This workspace has no record with that sequence number.")

    def stats(self) -> JsonObject:
        by_tag, by_verdict, all_tokens = Counter[str](), Counter[str](), 0
        with self._database.read() as connection:
            for policy_tag, verdict, records, tokens in Chain(connection, self._workspace.id).tally(Wanted()):
                by_tag[policy_tag] += records
                by_verdict[verdict] += records
                all_tokens += tokens
        return {"total": by_tag.total(), "tokens": all_tokens, "by_verdict": by_verdict, "by_policy_tag": by_tag}

    def verify(self) -> JsonObject:
        end, broken = End(), None
        with self._database.snapshot() as connection:
            try:
                Chain(connection, self._workspace.id).check(end)
            except Broken as error:
                broken = error
        return {
            "ok": broken is None,
            "count": end.seq,
            "first_broken_seq": broken and broken.seq,
            "detail": str(broken or "The chain is whole."),
            "last_anchor": None,
        }

    def health(self) -> JsonObject:
        names = {"workspace": self._workspace.name, "org_id": org_id_of(self._workspace)}
        return {"status": "ok", "version": __version__, **names, "evaluator": {"status": "configured", "kind": "rules"}}


def shown(kept: Kept) -> JsonObject:
    """The verdict is given on arrival, and by no model."""
    created_at = to_datetime(kept.timestamp_us).isoformat(timespec="microseconds")
    fields = {name: value for name, value in kept.link.items() if name != "org_id"}
    return fields | {
        "created_at": created_at,
        "gemini_verdict": None,
        "grading_status": "graded",
        "graded_at": created_at,
    }
