"""Carries a reply from the provider to the client, past the meter."""

import time
from collections.abc import Awaitable, Callable

from counterfoil.core.errors import HttpError
from counterfoil.gateway import headers, reshaping
from counterfoil.gateway.call import Call
from counterfoil.gateway.client import ClientConnection
from counterfoil.gateway.watch import Watchdog
from counterfoil.records.masking import mask
from counterfoil.records.privacy import MIN_SECRET
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire.jsontext import BadJson
from counterfoil.wire.meter import Meter
from counterfoil.wire.observer import StreamObserver

MAX_REPLY = 256 << 20  # for a whole reply, or for one event of a stream
_UNMISTAKABLE_SECRET = 20  # a model may well write a shorter "key", such as sk-no-key-required, of its own accord


def take_head(call: Call, reply: ProviderResponse) -> bool:
    """Notes the reply's status and headers, and tells whether a stream follows."""
    call.provider_status = status = reply.status
    call.reply_headers = passed = headers.to_client(reply.headers)
    if (values := b"\n".join([value for _, value in passed])) != _without_key(call, values, is_header=True):
        call.reply_headers = [(name, _without_key(call, value, is_header=True)) for name, value in passed]
    if not (200 <= status < 300 or 400 <= status < 600):
        # Following a redirect would hand our key to whichever host it names.
        raise HttpError(502, "provider_bad_reply", f"The provider answered with status {status}. Check its base URL.")
    return status < 300 and call.protocol.is_stream(dict(call.reply_headers).get(b"content-type"), call.sent)


async def take_body(call: Call, reply: ProviderResponse, watch: Watchdog | None = None) -> None:
    """Reads and meters a reply that is no stream. It is held back whole, since nonsense must become a 502."""
    pieces, size = [], 0
    while piece := await reply.read():
        pieces.append(piece)
        size += len(piece)
        if size > MAX_REPLY:
            raise _too_large()
        if watch is not None:
            watch.heard_at = time.monotonic()
    call.reply_body = body = b"".join(pieces)
    try:
        call.meter.read_body(body)
    except BadJson as error:
        if reply.status < 400 and (body or call.endpoint.billed):
            raise HttpError(502, "provider_bad_reply", f"The provider's reply {error}.") from None
    if call.meter.is_nonsense and reply.status < 400 and call.endpoint.billed:
        raise HttpError(502, "provider_bad_reply", "The provider's reply is JSON, but no answer. Check its base URL.")
    call.reply_body = _without_key(call, body)
    if call.translation or call.search:
        reshaping.reshape_body(call, reply.status)


async def relay_stream(
    call: Call,
    reply: ProviderResponse,
    client: ClientConnection,
    watch: Watchdog,
    finish: Callable[[Call], Awaitable[None]],
) -> bytes:
    """Passes on whole events as they come, and returns the bytes after the last one.

    `finish` is called before the closing event leaves, since a client takes that for its last byte.
    """
    meter, framer, (tap, shown) = call.meter, call.protocol.stream.new_framer(), _taps(call)
    filter_events = call.outbound.filter_events if call.outbound else None
    # The gate that keeps this call's content may be older than a key that was fetched for it.
    feed = (lambda events: tap.feed(_without_key(call, events))) if _has_fetched_key(call) else tap.feed
    watch.start()
    if not client.has_head:
        await client.send_head(reply.status, call.reply_headers)
    while True:
        try:
            piece = await reply.read()
        except HttpError:
            if rest := framer.flush():
                feed(rest)
                await client.write(b"" if shown else _without_key(call, rest))
            raise
        if not piece:
            break
        watch.heard_at = now = time.monotonic()
        if not (events := framer.feed(piece)):
            if framer.buffered > MAX_REPLY:
                raise _too_large()
            continue
        feed(events)
        if call.first_output_at is None and meter.output_deltas:
            call.first_output_at = now
        events = _without_key(call, filter_events(events) if filter_events else events)
        if shown:
            events = reshaping.reshaped_events(call, shown, events)
        if (shown or tap).meter.ended:
            await finish(call)
        if events:
            await client.write(events)
            watch.wrote_at = now
    feed(rest := framer.flush())
    rest = _without_key(call, filter_events(rest) if filter_events else rest)
    return reshaping.reshaped_end(call, shown, rest) if shown else rest


def _taps(call: Call) -> tuple[StreamObserver, StreamObserver | None]:
    """On the provider's stream, and on the client's if that is another. Content is kept as the client gets it."""

    protocol = call.endpoint.protocol

    def keeping(meter: Meter) -> StreamObserver:
        if call.capture and call.capture.is_sampled:
            return StreamObserver(protocol.stream, meter, protocol.new_accumulator(), call.capture.raw_limit)
        return StreamObserver(protocol.stream, meter)

    if call.translation or call.search:
        call.tap, call.shown = (
            StreamObserver(call.protocol.stream, call.meter),
            call.shown or keeping(protocol.new_meter()),
        )
    else:
        call.tap = keeping(call.meter)
    return call.tap, call.shown


def _without_key(call: Call, data: bytes, *, is_header: bool = False) -> bytes:
    for key in call.outbound.secrets if call.outbound else ():
        if data.find(key.encode()) >= 0:  # `in` first tries it as a number, which costs more than the search
            by_model = not (is_header or call.meter.failed or (call.provider_status or 0) >= 400)
            if len(key) >= (_UNMISTAKABLE_SECRET if by_model and not _has_fetched_key(call) else MIN_SECRET):
                call.note_edit("provider_key_masked")
                data = data.replace(key.encode(), mask(key).encode())
    return data


def _has_fetched_key(call: Call) -> bool:
    return call.outbound is not None and call.outbound.provider.key_command is not None


def _too_large() -> HttpError:
    return HttpError(502, "provider_bad_reply", f"The provider sent over {MAX_REPLY >> 20} MiB in one piece.")
