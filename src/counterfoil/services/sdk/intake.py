"""Takes in batches. Those that arrive during one commit share the next, which is what makes ingest quick."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Sequence

from counterfoil.access.keyring import Keyring
from counterfoil.access.rates import Rates
from counterfoil.errors import HttpError
from counterfoil.gateway.visit import Visit
from counterfoil.records.gate import LiveGate
from counterfoil.records.record import Caller
from counterfoil.records.sdk_batch import read_batch
from counterfoil.services.sdk.linking import Batch, Linker
from counterfoil.store.database import Database, Refused, lock_records
from counterfoil.wire.jsontext import JsonObject

Answer = JsonObject | Exception

_RECORDS_PER_COMMIT = 1000  # or one batch, however long
_LINGER_SECONDS = 0.01
_LARGE_BODY = 64 << 10


class Intake:
    def __init__(self, database: Database, keyring: Keyring, rates: Rates, gate: LiveGate) -> None:
        self._database = database
        self._keyring = keyring
        self._gate = gate
        self._rates = rates  # apart from that of model calls, so that neither crowds out the other
        self._waiting: deque[tuple[Batch, asyncio.Future[Answer]]] = deque()
        self._committing: asyncio.Task[None] | None = None
        self._senders = 0  # that were at work during the last commit

    async def take(self, visit: Visit, caller: Caller, body: bytes) -> JsonObject:
        """Returns after the commit."""
        grant = self._keyring.grants.by_key_id.get(caller.key_id)
        if grant and grant.key.rate_limit_rpm:
            await self._rates.admit(caller.key_id, grant.key.rate_limit_rpm)
        gate = self._gate.current.knowing(*visit.credentials())
        body = gate.without_secrets(body)
        records = await asyncio.to_thread(read_batch, body) if len(body) > _LARGE_BODY else read_batch(body)
        answered = asyncio.get_running_loop().create_future()
        self._waiting.append((Batch(visit, caller, gate, records), answered))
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
        except Refused as error:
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
                workspace_id: Linker(connection, workspace_id, its) for workspace_id, its in by_workspace.items()
            }
            for batch in batches:
                try:
                    answers.append(linkers[batch.caller.workspace_id].take(batch))
                except HttpError as refusal:
                    answers.append(refusal)
            for linker in linkers.values():
                linker.write()
        return answers
