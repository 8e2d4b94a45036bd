"""The upstream of a replay. A request is looked up before any budget is asked."""

from collections.abc import Callable, Sequence
from functools import cache

from msgspec.structs import replace

from counterfoil.config import Config, Provider, Target
from counterfoil.errors import HttpError
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Outbound, Reply, Upstream
from counterfoil.records.gate import Gate, may_be_real
from counterfoil.records.kept import KeptCall, KeptRun
from counterfoil.replay.answer import Answer, answer_of, lack_in
from counterfoil.replay.script import Script
from counterfoil.replay.volatile import Volatile
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import as_object


class Player:
    def __init__(
        self,
        run: KeptRun,
        volatile: Volatile,
        gate: Gate,
        providers: Sequence[Provider],
        live: Upstream | None,
        report: Callable[[str], None],
    ) -> None:
        """`gate` must mask a request as the recorded ones were masked. `live` takes over after the first miss."""
        self.script = Script(run.calls, volatile)
        self.misses = 0
        self.cued: dict[str, KeptCall] = {}  # by the id of the request that each answers
        self._errands = {call.record.endpoint: call for call in run.calls if call.record.method == "GET"}
        self._gate = gate
        self._providers = providers
        self._live = live
        self._report = report

    @property
    def has_gone_live(self) -> bool:
        return self._live is not None and self.misses > 0

    def recorded_at(self, call: Call) -> Target | None:
        """Cues the call's answer, and names the provider that gave it. None for a call that goes live."""
        if not self.has_gone_live and (found := self._look_up(call)):
            self.cued[call.visit.request_id] = found
            namesakes = (each for each in self._providers if each.name == found.record.provider)
            return Target(next(namesakes, self._providers[0]))
        if self._live is None:
            message = "This request is not in the recording. The output of `counterfoil replay` shows how it differs."
            raise HttpError(400, "replay_miss", message, headers={"x-should-retry": "false"})
        return None

    async def send(self, outbound: Outbound) -> Reply:
        if found := self.cued.get(outbound.request_id):
            return answer_of(found, as_object(jsontext.loads(outbound.body)) if outbound.body.startswith(b"{") else {})
        if self._live and self.has_gone_live:
            return await self._live.send(outbound)
        # The gateway's own requests, such as for the list of models.
        errand = self._errands.get("/v1" + outbound.path.partition("?")[0])
        return answer_of(errand, {}) if errand else Answer(404, {}, [])

    def _look_up(self, call: Call) -> KeptCall | None:
        route, request = (call.visit.method, call.visit.path), call.request
        gate = self._gate.knowing(*filter(may_be_real, call.visit.credentials()))
        piece = request and gate.request(request)
        body = piece.whole() if piece else b"null"
        if found := self.script.take(route, body):
            found = replace(found, response=cache(found.response))  # a long stream is slow to unfold
        lack = found and lack_in(found)
        if found and not lack:
            return found
        self.misses += 1
        heading = "the run goes live from here" if self._live else "replay miss"
        reasons = [lack] if lack else self.script.explain(route, body)
        self._report("\n  ".join([f"{heading}: {' '.join(route)} cannot be answered from the recording.", *reasons]))
        return None


def nobody(run: KeptRun) -> Config:
    """A provider like the recorded one, which takes every model and is never called."""
    name = next((call.record.provider for call in run.calls if call.record.provider), "recording")
    by_login = any(call.record.metadata.get("notional") for call in run.calls)
    return Config.of(Provider(name, "http://recording.invalid", auth="client" if by_login else "auto"))
