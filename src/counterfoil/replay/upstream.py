"""A recorded call as the reply of a provider.

The upstream of a replay. A request is looked up before any budget is asked.

The admission of a replay that may go live.
"""

from collections.abc import Callable, Sequence
from functools import cache

from msgspec.structs import replace

from counterfoil.config import Config, Provider, Target
from counterfoil.core.errors import HttpError
from counterfoil.gateway.hooks import CallHook
from counterfoil.gateway.ports import Admission, MaxCost, Reservation
from counterfoil.gateway.request_info import RequestInfo
from counterfoil.gateway.types import Call, Plan, PreparedAttempt
from counterfoil.records.privacy import PrivacyFilter, looks_like_real_key
from counterfoil.records.record import Caller, CapturedCall, CapturedRun, Record
from counterfoil.replay.matching import MatchNormalizer, RequestMatcher
from counterfoil.upstream.base import ProviderRequest, ProviderResponse, SendState, Upstream
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects
from counterfoil.wire.registry import get_registry
from counterfoil.wire.stream import StreamFormat


class RecordedResponse:
    def __init__(
        self, status: int, headers: dict[str, str], pieces: list[bytes], ending: HttpError | None = None
    ) -> None:
        self.status = status
        self.headers: Sequence[tuple[bytes, bytes]] = [
            (name.encode(), value.encode()) for name, value in headers.items()
        ]
        self._pieces = iter(pieces)
        self._ending = ending

    async def read(self) -> bytes:
        if not (piece := next(self._pieces, b"")) and self._ending:
            raise self._ending
        return piece

    def close(self) -> None:
        pass


def lack_in(call: CapturedCall) -> str | None:
    """Why it cannot be answered, though it was recorded."""
    response = as_object(jsontext.loads(call.response()))
    if any(isinstance(item.get("embedding"), dict) for item in as_objects(response.get("data"))):
        return "A sidecar keeps only the size of an embedding."
    return "Its reply was not kept." if response.keys() & {"$binary", "_assembled", "_capture_failed"} else None


def answer_of(call: CapturedCall, request: JsonObject) -> RecordedResponse:
    """Raises the gateway's own error, if that is what the command got."""
    record, protocol, body = call.record, get_registry().protocol_at(call.record.endpoint), call.response()
    if call.has_frames:
        return _stream(record, protocol.stream, jsontext.loads(body))
    status = record.attempts[-1].status_code if record.attempts else None
    has_no_reply = body == b"null" and not record.response_headers
    is_our_error = "error_code" in record.metadata or status != record.status_code or has_no_reply
    if is_our_error and (record.error_message or status is None):
        raise _error_of(record)
    reply, headers = jsontext.loads(body), {"content-type": "application/json", **record.response_headers}
    endpoint = get_registry().endpoint_at(record.endpoint)
    is_stream = request.get("stream") is True or (endpoint and endpoint.always_streams)
    if is_stream and record.status_code < 300 and (events := protocol.restream(as_object(reply), request)):
        return RecordedResponse(record.status_code, headers | protocol.stream.headers, events)
    text = reply.encode(errors="replace") if isinstance(reply, str) else b"" if reply is None else body
    return RecordedResponse(record.status_code, headers, [text])


def _stream(record: Record, stream: StreamFormat, text: str) -> RecordedResponse:
    """The record's status and headers may be those of a later round of search, which the command never saw."""
    frames = list(stream.split_events(text.encode(errors="replace")))
    tells_its_error = bool(frames) and b'"message":' + jsontext.dumps(record.error_message) in frames[-1]
    is_cut = "error_code" in record.metadata and not tells_its_error
    return RecordedResponse(
        200, record.response_headers | stream.headers, frames, _error_of(record) if is_cut else None
    )


def _error_of(record: Record) -> HttpError:
    code = record.metadata.get("error_code", "recorded_error")
    headers = {"x-should-retry": "false"} if record.status_code == 429 else {}
    return HttpError(record.status_code, code, record.error_message or "", headers=headers)


class ReplayUpstream(CallHook):
    def __init__(
        self,
        run: CapturedRun,
        volatile: MatchNormalizer,
        privacy: PrivacyFilter,
        providers: Sequence[Provider],
        live: Upstream | None,
        report: Callable[[str], None],
    ) -> None:
        """`gate` must mask a request as the recorded ones were masked. `live` takes over after the first miss."""
        self.script = RequestMatcher(run.calls, volatile)
        self.misses = 0
        self.cued: dict[str, CapturedCall] = {}  # by the id of the request that each answers
        self._errands = {call.record.endpoint: call for call in run.calls if call.record.method == "GET"}
        self._privacy = privacy
        self._providers = providers
        self._live = live
        self._report = report

    @property
    def has_gone_live(self) -> bool:
        return self._live is not None and self.misses > 0

    async def plan(self, call: Call, plan: Plan) -> Plan:
        """Find the call's recorded response, and route it to the provider that gave that, unless it goes live."""
        if not self.has_gone_live and (found := self._look_up(call)):
            self.cued[call.info.request_id] = found
            namesakes = (each for each in self._providers if each.name == found.record.provider)
            # A recording has what the client got, so nothing may change it again.
            return replace(plan, targets=(Target(next(namesakes, self._providers[0])),), passthrough=True)
        if self._live is None:
            message = "This request is not in the recording. The output of `counterfoil replay` shows how it differs."
            raise HttpError(400, "replay_miss", message, headers={"x-should-retry": "false"})
        return plan

    async def send(self, outbound: ProviderRequest, state: SendState) -> ProviderResponse:
        if found := self.cued.get(outbound.request_id):
            return answer_of(found, as_object(jsontext.loads(outbound.body)) if outbound.body.startswith(b"{") else {})
        if self._live and self.has_gone_live:
            return await self._live.send(outbound, state)
        # The gateway's own requests, such as for the list of models.
        errand = self._errands.get(outbound.protocol.base_path + outbound.path.partition("?")[0])
        return answer_of(errand, {}) if errand else RecordedResponse(404, {}, [])

    def _look_up(self, call: Call) -> CapturedCall | None:
        route, request = (call.info.method, call.info.path), call.request
        privacy = self._privacy.with_secrets(*filter(looks_like_real_key, call.info.credentials()))
        piece = request and privacy.request(request)
        body = piece.assemble() if piece else b"null"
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


def nobody(run: CapturedRun) -> Config:
    """A provider like the recorded one, which takes every model and is never called."""
    name = next((call.record.provider for call in run.calls if call.record.provider), "recording")
    by_login = any(call.record.metadata.get("notional") for call in run.calls)
    return Config.of(Provider(name, "http://recording.invalid", auth="client" if by_login else "auto"))


class OnlyLiveCalls(Admission):
    """The admission of a replay that may go live. A call that the recording answers is free, so no limit applies."""

    def __init__(self, admission: Admission, replay: ReplayUpstream) -> None:
        self._admission = admission
        self._replay = replay

    async def identify(self, info: RequestInfo) -> Caller:
        return await self._admission.identify(info)

    def check_attempt(self, call: Call, attempt: PreparedAttempt) -> None:
        if self._is_live(call):
            self._admission.check_attempt(call, attempt)

    async def reserve(self, call: Call, attempt: PreparedAttempt, max_cost: MaxCost) -> Reservation | None:
        return await self._admission.reserve(call, attempt, max_cost) if self._is_live(call) else None

    def remaining_budget(self, call: Call) -> int | None:
        return self._admission.remaining_budget(call) if self._is_live(call) else None

    def _is_live(self, call: Call) -> bool:
        return self._replay.has_gone_live and call.info.request_id not in self._replay.cued
