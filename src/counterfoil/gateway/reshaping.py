"""Turns the provider's reply into the client's, where translation or web search stands between them."""

from counterfoil.core.errors import HttpError
from counterfoil.gateway.call import Call
from counterfoil.gateway.client import JSON
from counterfoil.wire.observer import StreamObserver


def reshape_body(call: Call, status: int) -> None:
    if call.shown:
        return  # an earlier round has begun a stream, so all that can follow is an event
    if translation := call.translation:
        body = call.reply_body
        call.reply_body = translation.response(body) if status < 400 else translation.error(status, body)
        call.reply_headers = [*(header for header in call.reply_headers if header[0] != JSON[0]), JSON]
    if call.search and status < 400 and not call.meter.failed:
        call.reply_body = call.search.reply(call.reply_body)


def lost_round(status: int) -> HttpError:
    """For a later round of a stream that was answered with a whole reply."""
    if status >= 400:
        return HttpError(status, "provider_error", f"After a search, the provider answered with status {status}.")
    return HttpError(502, "provider_bad_reply", "After a search, the provider answered with no stream.")


def failure_between_rounds(call: Call, error: HttpError) -> bytes:
    """The event that ends a stream whose next round never began."""
    if not (call.search and call.shown and (call.tap is None or call.search.wants_more)) or error.status == 499:
        return b""
    call.shown.feed(event := call.search.failure(error))
    return event


def reshaped_events(call: Call, shown: StreamObserver, events: bytes) -> bytes:
    if call.translation:
        events = call.translation.events(events)
    if call.search:
        events = call.search.events(events)
    shown.feed(events)
    return events


def reshaped_end(call: Call, shown: StreamObserver, rest: bytes) -> bytes:
    """`rest` is what followed the provider's last whole event."""
    events = rest and rest + b"\n\n"
    if call.translation:
        events = call.translation.events(events) + call.translation.end()
    if call.search:
        events = call.search.events(events) + call.search.end()
    shown.feed(events)
    return events
