"""A request, a reply and a stream in each protocol. Every one uses 100 tokens in and 20 out."""

from dataclasses import dataclass, field

from tests.support.provider import event, named_events

HELLO = [{"role": "user", "content": "Hello"}]
CHAT_USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
USAGE = {"input_tokens": 100, "output_tokens": 20}


@dataclass
class Sample:
    path: str
    request: dict
    reply: dict
    events: list = field(default_factory=list)
    cost_usd: float = 0.000027  # at the list price of gpt-4o-mini

    def __str__(self):
        return self.path.rpartition("/")[2]

    def call(self, gateway, key=None, headers=None, **fields):
        headers = (headers or {}) | ({"authorization": f"Bearer {key}"} if key else {})
        return gateway.http.post(self.path, json=self.request | fields, headers=headers)

    def open_stream(self, gateway, **fields):
        return gateway.http.stream("POST", self.path, json=self.request | {"stream": True} | fields)

    def script(self, exchange):
        return exchange.stream(self.events) if exchange.json.get("stream") else exchange.reply(self.reply)


def chunk(delta=None, finish_reason=None, **fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o-mini"}
    return event(head | {"choices": choices} | fields)


def completion(usage=CHAT_USAGE, model="gpt-4o-mini", text="Hi there"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": model}
    return head | {"choices": [choice], "usage": usage}


def message(usage=USAGE, model="claude-haiku-4-5", **fields):
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": model}
    return (
        head | {"content": [{"type": "text", "text": "Hi there"}], "stop_reason": "end_turn", "usage": usage} | fields
    )


def message_events(first_usage, last_usage, model="claude-haiku-4-5"):
    return named_events(
        {"type": "message_start", "message": message(first_usage, model, content=[], stop_reason=None)},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " there"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last_usage},
        {"type": "message_stop"},
    )


def response(response_id="resp_1", **fields):
    text = {"type": "output_text", "text": "Hi there", "annotations": []}
    item = {"id": f"msg_of_{response_id}", "type": "message", "role": "assistant", "content": [text]}
    head = {"id": response_id, "object": "response", "model": "gpt-4o-mini", "status": "completed", "error": None}
    return head | {"output": [item], "usage": USAGE} | fields


def response_events(response_id="resp_1", **fields):
    whole = response(response_id, **fields)
    item = response(response_id)["output"][0]
    place = {"output_index": 0, "content_index": 0, "item_id": item["id"]}
    return named_events(
        {"type": "response.created", "response": whole | {"status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
        {"type": "response.content_part.added", **place, "part": item["content"][0] | {"text": ""}},
        {"type": "response.output_text.delta", **place, "delta": "Hi"},
        {"type": "response.output_text.delta", **place, "delta": " there"},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": f"response.{whole['status']}", "response": whole},
    )


CHAT = Sample(
    "/v1/chat/completions",
    {"model": "gpt-4o-mini", "messages": HELLO},
    completion(),
    [
        chunk({"role": "assistant", "content": ""}),
        chunk({"content": "Hi"}),
        chunk({"content": " there"}),
        chunk({}, "stop"),
        chunk(usage=CHAT_USAGE),
        event("[DONE]"),
    ],
)
MESSAGES = Sample(
    "/v1/messages",
    {"model": "claude-haiku-4-5", "max_tokens": 50, "messages": HELLO},
    message(),
    message_events({"input_tokens": 100, "output_tokens": 1}, {"output_tokens": 20}),
    cost_usd=0.0002,
)
RESPONSES = Sample("/v1/responses", {"model": "gpt-4o-mini", "input": "Hello"}, response(), response_events())
CONVERSATIONS = (CHAT, MESSAGES, RESPONSES)

EMBEDDINGS = Sample(
    "/v1/embeddings",
    {"model": "text-embedding-3-small", "input": "Hello"},
    {
        "object": "list",
        "model": "text-embedding-3-small",
        "data": [{"object": "embedding", "index": 0, "embedding": [0.5, -0.25]}],
        "usage": {"prompt_tokens": 100, "total_tokens": 100},
    },
    cost_usd=0.000002,
)
