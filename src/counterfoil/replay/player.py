"""The admission and the upstream of a replay. A request is looked up before any budget is asked."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from counterfoil.config import Config, Provider, Target
from counterfoil.errors import HttpError
from counterfoil.gateway.admission import Admission, Unguarded
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Hold, Outbound, Reply, Sink, Upstream
from counterfoil.gateway.visit import Visit
from counterfoil.pricing.quote import Quote
from counterfoil.records.gate import Gate, may_be_real
from counterfoil.records.kept import KeptCall, KeptRun
from counterfoil.records.record import Caller, Record
from counterfoil.replay.answer import Answer, answer_of, lack_in
from counterfoil.replay.script import Script
from counterfoil.replay.volatile import Volatile
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import as_object


class Live(NamedTuple):
    admission: Admission
    upstream: Upstream


class Player(Unguarded):
    def __init__(
        self,
        run: KeptRun,
        volatile: Volatile,
        gate: Gate,
        providers: Sequence[Provider],
        live: Live | None,
        sink: Sink,
        report: Callable[[str], None],
    ) -> None:
        """`gate` must mask a request as the recorded ones were masked."""
        self.script = Script(run.calls, volatile)
        self.misses = 0
        self._errands = {call.record.endpoint: call for call in run.calls if call.record.method == "GET"}
        self._gate = gate
        self._providers = providers
        self._live = live
        self._sink = sink
        self._report = report
        self._cued: dict[str, KeptCall] = {}  # by the id of the request that each answers

    @property
    def _gone_live(self) -> Live | None:
        """Where every call goes after the first miss."""
        return self._live if self.misses else None

    async def identify(self, visit: Visit) -> Caller:
        return await (self._live.admission.identify(visit) if self._live else super().identify(visit))

    def recorded_at(self, call: Call) -> Target | None:
        """Cues the call's answer, and names the provider that gave it. None for a call that goes live."""
        if not self._gone_live and (found := self._look_up(call)):
            self._cued[call.visit.request_id] = found
            namesakes = (each for each in self._providers if each.name == found.record.provider)
            return Target(next(namesakes, self._providers[0]))
        if self._live is None:
            message = "This request is not in the recording. The output of `counterfoil replay` shows how it differs."
            raise HttpError(400, "replay_miss", message, headers={"x-should-retry": "false"})
        return None

    def check_models(self, call: Call) -> None:
        self._admission_for(call).check_models(call)

    async def hold(self, call: Call, quote: Callable[[int], Quote | None]) -> Hold | None:
        return await self._admission_for(call).hold(call, quote)

    def remaining(self, call: Call) -> int | None:
        return self._admission_for(call).remaining(call)

    async def send(self, outbound: Outbound) -> Reply:
        if found := self._cued.get(outbound.request_id):
            return answer_of(found, as_object(jsontext.loads(outbound.body)) if outbound.body.startswith(b"{") else {})
        if live := self._gone_live:
            return await live.upstream.send(outbound)
        # The gateway's own requests, such as for the list of models.
        errand = self._errands.get("/v1" + outbound.path.partition("?")[0])
        return answer_of(errand, {}) if errand else Answer(404, {}, [])

    def check_room(self) -> None:
        self._sink.check_room()

    def begin(self, record: Record, room: int) -> None:
        self._sink.begin(record, room)

    def end(self, record: Record) -> None:
        """A replayed call keeps the time and the cost that it first had."""
        if found := self._cued.pop(record.request_id, None):
            as_now = {
                "timestamp_us": record.timestamp_us,
                "bodies": record.bodies,
                "response_headers": record.response_headers,
            }
            record = replace(
                found.record, metadata=found.record.metadata | record.metadata | {"replayed": True}, **as_now
            )
        elif not self._gone_live:
            record.metadata["replayed"] = True
        self._sink.end(record)

    def _admission_for(self, call: Call) -> Admission:
        return self._live.admission if self._live and not call.is_verbatim else Unguarded()

    def _look_up(self, call: Call) -> KeptCall | None:
        route, request = (call.visit.method, call.visit.path), call.request
        gate = self._gate.knowing(*filter(may_be_real, call.visit.credentials()))
        piece = request and gate.request(request)
        body = piece.whole() if piece else b"null"
        found = self.script.take(route, body)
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
