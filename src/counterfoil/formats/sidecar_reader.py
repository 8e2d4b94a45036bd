"""Reads a sidecar's folder."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from counterfoil import money
from counterfoil.clock import to_us
from counterfoil.errors import ConfigError
from counterfoil.formats.sidecar_files import PAYLOADS, STATS, USAGE
from counterfoil.ids import trace_id_for
from counterfoil.pricing.cost import UNKNOWN, Cost
from counterfoil.records.kept import KeptCall, KeptRun
from counterfoil.records.record import Attempt, Caller, Labels, Outcome, Record
from counterfoil.usage import Usage
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, as_count, as_object, as_text

LOG_FULL = b'{"_log_full":true}'
MISSING = b'{"_missing":true}'
NOT_KEPT = ("_log_full", "_missing")

_NULL = Raw(b"null")
_CALLER = Caller(auth_method="local")


class _Line(Struct, gc=False):
    seq: str
    timestamp: datetime
    status_code: int
    endpoint: str = "chat"
    returned_status_code: int | None = None
    generation_id: Any = None
    error: Any = None


class _Stats(_Line, gc=False):
    model: Any = None
    routed_model: Any = None
    provider: Any = None
    serving_provider: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None
    cached_tokens: Any = None
    reasoning_tokens: Any = None
    cost_usd: float | None = None
    latency_ms: float | None = None


class _Payload(_Line, gc=False):
    request: Raw = _NULL
    received_request: Raw = _NULL
    response: Raw = _NULL
    blobs: dict[str, Raw] | None = None
    truncated: bool = False


Line = TypeVar("Line", bound=_Line)


def read_sidecar_folder(folder: Path) -> KeptRun:
    if not any((folder / name).exists() for name in (STATS, PAYLOADS)):
        raise ConfigError(f"{folder}: holds neither {STATS} nor {PAYLOADS}. For a server's folder, pass --data-dir.")
    warnings: list[str] = []
    payloads = {line.seq: line for line in _lines(folder / PAYLOADS, _Payload, warnings)}
    stats = {line.seq: line for line in _lines(folder / STATS, _Stats, warnings)}
    blobs = {name: value for line in payloads.values() if line.blobs for name, value in line.blobs.items()}
    if lost := [line for seq, line in payloads.items() if seq not in stats]:
        warnings.append(f"{len(lost):,} of its calls have no line in {STATS}, so their cost is unknown.")
        stats |= {line.seq: _Stats(*msgspec.structs.astuple(line)[: len(_Line.__struct_fields__)]) for line in lost}
    run_id = _run_id(folder)
    trace_id, calls = trace_id_for(run_id), []
    for seq, line in stats.items():
        payload, labels = payloads.get(seq), Labels(run_id, trace_id, session_id=seq.rpartition("-")[0])
        calls.append(
            KeptCall(_record(line, payload, labels), partial(_request, payload, blobs), partial(_response, payload))
        )
    return KeptRun(calls, warnings=warnings)


def _lines(path: Path, shape: type[Line], warnings: list[str]) -> Iterator[Line]:
    """A line that a crash tore may stand anywhere, since later processes go on after it."""
    if not path.exists():
        return
    decode, unreadable = msgspec.json.Decoder(shape).decode, []
    with path.open("rb", buffering=1 << 20) as file:
        for number, text in enumerate(file, 1):
            try:
                try:
                    yield decode(text)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    if text.removeprefix(codecs.BOM_UTF8).strip():
                        yield _read_leniently(text, shape)
            except (BadJson, msgspec.DecodeError, RecursionError):
                unreadable.append(number)
    if unreadable:
        more = f" and {len(unreadable) - 1:,} more are" if len(unreadable) > 1 else " is"
        warnings.append(f"{path.name}: line {unreadable[0]}{more} torn or damaged, and left out.")


def _read_leniently(text: bytes, shape: type[Line]) -> Line:
    """For what msgspec refuses, such as half a surrogate pair."""
    fields = jsontext.load_object(text)
    for name in fields.keys() & {"request", "received_request", "response"}:
        fields[name] = Raw(jsontext.dumps(fields[name]))
    fields["blobs"] = {name: Raw(jsontext.dumps(value)) for name, value in as_object(fields.get("blobs")).items()}
    return msgspec.convert(fields, shape)


def _run_id(folder: Path) -> str:
    with suppress(OSError, BadJson):  # the snapshot adds nothing but this name
        return as_text(jsontext.load_object((folder / USAGE).read_bytes()).get("evaluation_run_id")) or "sidecar"
    return "sidecar"


def _record(line: _Stats, payload: _Payload | None, labels: Labels) -> Record:
    status, error = line.returned_status_code or line.status_code, as_text(line.error) or None
    outcome: Outcome = "failure" if 400 <= status < 500 else "error" if error or status >= 500 else "success"
    usage = Usage(
        prompt_tokens=as_count(line.prompt_tokens),
        cache_read_tokens=as_count(line.cached_tokens),
        completion_tokens=as_count(line.completion_tokens),
        reasoning_tokens=as_count(line.reasoning_tokens),
    )
    provider = as_text(line.serving_provider) or as_text(line.provider) or "unknown"
    model, served, response_id = (as_text(name) or None for name in (line.model, line.routed_model, line.generation_id))
    return Record(
        request_id=line.seq,
        timestamp_us=to_us(line.timestamp),
        caller=_CALLER,
        labels=labels,
        method="POST",
        endpoint="/v1/embeddings" if line.endpoint == "embedding" else "/v1/chat/completions",
        model=model,
        status_code=status,
        outcome=outcome,
        error_message=error,
        response_time_ms=line.latency_ms,
        attempts=(
            Attempt(provider, model, _cost(line, payload), line.status_code, usage, (), served, None, response_id),
        ),
    )


def _cost(line: _Stats, payload: _Payload | None) -> Cost:
    if line.cost_usd is None or not 0 <= line.cost_usd < 1e6:
        return UNKNOWN
    # The files do not say where a cost came from, but a reply that states none cannot have been the source.
    is_ours = payload is not None and not payload.truncated and b'"cost' not in bytes(payload.response)
    return Cost(round(line.cost_usd * money.PICO_PER_USD), "computed" if is_ours else "reported")


def _request(payload: _Payload | None, blobs: dict[str, Raw]) -> bytes:
    """As the agent sent it."""
    if payload is None or payload.truncated:
        return LOG_FULL if payload else MISSING
    request = jsontext.loads(payload.request if payload.received_request == _NULL else payload.received_request)
    if not isinstance(request, dict):
        return jsontext.dumps(request)

    def resolved(name: object) -> object:
        return jsontext.loads(blobs.get(name, MISSING)) if isinstance(name, str) else name

    if isinstance(request.get("messages"), list):
        request["messages"] = list(map(resolved, request["messages"]))
    if "tools" in request:
        request["tools"] = resolved(request["tools"])
    return jsontext.dumps(request)


def _response(payload: _Payload | None) -> bytes:
    return MISSING if payload is None else LOG_FULL if payload.truncated else bytes(payload.response)
