"""A whole reply as the stream that would have given it. The reverse of `rebuild`."""

from counterfoil.wire import jsontext, sse
from counterfoil.wire.jsontext import JsonObject, as_object
from counterfoil.wire.protocols import MESSAGES, RESPONSES, Protocol
from counterfoil.wire.restream import chat, messages, responses


def stream_of(protocol: Protocol, reply: JsonObject, request: JsonObject) -> list[bytes]:
    if protocol in (MESSAGES, RESPONSES):
        events = (messages if protocol is MESSAGES else responses).events(reply)
        return [sse.event(jsontext.dumps(event), event["type"]) for event in events]
    wants_usage = as_object(request.get("stream_options")).get("include_usage") is True
    return [*(sse.event(jsontext.dumps(chunk)) for chunk in chat.chunks(reply, wants_usage)), sse.event(b"[DONE]")]
