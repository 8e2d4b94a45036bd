"""The searches of one call, from round to round."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from counterfoil.config.web_search import WebSearch
from counterfoil.errors import HttpError
from counterfoil.tools.search.backends import Backends
from counterfoil.tools.search.rows import Row
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.search.dialogue import Dialogue
from counterfoil.wire.search.lookup import MAX_QUERY, Fault, Finding, Lookup, Result
from counterfoil.wire.search.splice import Splice
from counterfoil.wire.search.wish import Wish

_REFUSALS_ON_RECORD = 10  # a model that is stuck can ask for thousands in one round
_FAULTS: MappingProxyType[str, Fault] = MappingProxyType(
    {
        "invalid_query": "invalid_tool_input",
        "query_too_long": "query_too_long",
        "max_uses_exceeded": "max_uses_exceeded",
        "search_rate_limited": "too_many_requests",
    }
)


@dataclass
class Rounds:
    """Every search counts as a use, however it ends. After one too many, a last round has no search to call."""

    request: ModelRequest
    wish: Wish
    dialogue: Dialogue
    splice: Splice
    settings: WebSearch
    backends: Backends
    open_row: Callable[[int, int], Row]
    _uses: int = 0

    @property
    def wants_more(self) -> bool:
        return bool(self.splice.lookups)

    def reply(self, body: bytes) -> bytes:
        return self.splice.reply(body)

    def events(self, events: bytes) -> bytes:
        return self.splice.events(events)

    def end(self) -> bytes:
        return self.splice.end()

    def failure(self, error: HttpError) -> bytes:
        return self.splice.failure(error)

    async def search(self) -> bytes:
        splice = self.splice
        searches = [self._look_up(lookup, use) for use, lookup in enumerate(splice.lookups.values(), self._uses + 1)]
        self._uses += len(searches)
        # Waiting for all of them, whatever happens to one, leaves no row open.
        for raised in await asyncio.gather(*searches, return_exceptions=True):
            if raised is not None:
                raise raised
        splice.may_search = self._uses <= self._max_uses
        self.request = self.dialogue.next(splice.round, splice.lookups, may_search=splice.may_search)
        return splice.resume()

    @property
    def _max_uses(self) -> int:
        ceiling = self.settings.max_uses
        return ceiling if self.wish.max_uses is None else min(self.wish.max_uses, ceiling)

    async def _look_up(self, lookup: Lookup, use: int) -> None:
        row = self.open_row(use, self._max_uses) if use <= self._max_uses + _REFUSALS_ON_RECORD else None
        results: Sequence[Result] = ()
        error: HttpError | None = HttpError(499, "call_ended", "The call ended before its search did.")
        try:
            self._check(lookup.query, use)
            results, error = await self.backends.search(self.settings, lookup.query, self.wish.domains), None
            lookup.finding = Finding(results)
        except HttpError as failure:
            lookup.finding, error = Finding(fault=_FAULTS.get(failure.code, "unavailable")), failure
        finally:
            if row is not None:
                row.end(lookup.query, results, error)

    def _check(self, query: str, use: int) -> None:
        if use > self._max_uses:
            raise HttpError(429, "max_uses_exceeded", f"The call has used its limit of searches, {self._max_uses}.")
        if not query:
            raise HttpError(400, "invalid_query", "The model gave no query.")
        if len(query) > MAX_QUERY:
            raise HttpError(400, "query_too_long", f"The model's query is over {MAX_QUERY} characters.")


@dataclass
class Retold:
    """For a request that offers no search, but has searches in its history. Its reply passes as it is."""

    request: ModelRequest
    wants_more = False

    def reply(self, body: bytes) -> bytes:
        return body

    def events(self, events: bytes) -> bytes:
        return events

    def end(self) -> bytes:
        return b""

    def failure(self, error: HttpError) -> bytes:
        return b""

    async def search(self) -> bytes:
        return b""
