import json
from itertools import count
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.core.errors import ConfigError
from counterfoil.formats.recording import decode_stream, decoded_size, encode_recording, encode_stream, read_recording
from counterfoil.records.privacy import EXACT, PrivacyFilter
from counterfoil.records.record import CapturedCall, CapturedRun
from counterfoil.replay.matching import MatchNormalizer, RequestMatcher
from counterfoil.wire.request import ModelRequest
from tests.support.recording import Studio, asks
from tests.support.records import prose, record
from tests.support.samples import CHAT, CONVERSATIONS, MESSAGES, completion
from tests.support.sidecar import MODEL, Sidecar, billed

ROUTE = "POST", CHAT.path


@pytest.fixture
def studio(provider, tmp_path):
    return Studio(tmp_path, provider)


def numbered(provider):
    numbers = count(1)
    provider.script = lambda each: each.reply(completion(text=f"{each.json['messages'][0]['content']} {next(numbers)}"))


def texts(done):
    return [
        json.loads(body)["choices"][0]["message"]["content"] if status == 200 else status
        for status, body in done.replies
    ]


def test_every_kind_of_reply_comes_again_byte_for_byte(studio, provider):
    def script(exchange):
        if exchange.path == "/v1/models":
            exchange.reply({"data": [{"id": "listed"}]})
        elif b"refuse" in exchange.body:
            exchange.reply(b"<html>Slow down</html>", status=429, content_type="text/html")
        elif b"break" in exchange.body:
            exchange.start_stream(), exchange.write(CHAT.events[0]), exchange.drop()
        elif b"untyped" in exchange.body:
            (
                exchange.start_response(200, {"content-length": len(body := b"".join(MESSAGES.events))}),
                exchange.wfile.write(body),
            )
        else:
            next(sample for sample in CONVERSATIONS if sample.path == exchange.path).script(exchange)

    provider.script = script
    calls = [
        asks(sample, "Say $KEY \u2028\ud83d", stream=stream) for sample in CONVERSATIONS for stream in (False, True)
    ]
    calls += [
        asks(CHAT, "refuse"),
        asks(CHAT, "break", stream=True),
        asks(MESSAGES, "untyped", stream=True),
        {"path": "/v1/models"},
    ]
    first = studio.record(calls)
    provider.reset()
    again = studio.replay(calls)
    assert (first.statuses, first.replies[7][1][-5:]) == ([200] * 6 + [429, 200, 200, 200], "<cut>")
    assert again.replies == first.replies
    assert (again.returncode, again.stderr, provider.received) == (
        0,
        "counterfoil: replayed 9 of 9 calls, at no cost.\n",
        [],
    )


def test_repeats_come_in_order_and_parallel_calls_in_any(studio, provider):
    numbered(provider)
    first = texts(studio.record([asks(CHAT, "same"), asks(CHAT, "same"), [asks(CHAT, name) for name in "abc"]]))
    again = studio.replay([*(asks(CHAT, name) for name in "cba"), *[asks(CHAT, "same")] * 3])
    assert texts(again) == [*first[:1:-1], "same 1", "same 2", 400]
    assert (again.returncode, "more often than it was recorded" in again.stderr) == (1, True)


def test_a_miss_shows_a_diff_unless_it_is_ignored_or_goes_live(studio, provider):
    numbered(provider)
    studio.record([asks(CHAT, "a"), asks(CHAT, "one\nat 10:01\x1b[2J\nthree", user="x"), asks(CHAT, "c")])
    changed = [asks(CHAT, "a"), asks(CHAT, "one\nat 10:02\x1b[2J\nthree", user="y"), asks(CHAT, "c")]
    missed = studio.replay(changed)
    assert (missed.returncode, missed.statuses) == (1, [200, 400, 200])
    assert "first differs in messages[0]" in missed.stderr
    assert "\n  -  at 10:01\\x1b[2J\n  +  at 10:02\\x1b[2J\n" in missed.stderr
    assert studio.replay(changed, "--ignore", "user", "--ignore-pattern", r"\d\d:\d\d").returncode == 0
    before = (studio.folder / "run.cfr").read_bytes()
    assert "is unchanged" in studio.replay(changed[:1], "--live", "--out", "run.cfr").stderr
    assert (studio.folder / "run.cfr").read_bytes() == before
    live = studio.replay(changed, "--live", "--out", "run.cfr", "--budget", "1")
    assert (live.returncode, [text[-1] for text in texts(live)], len(provider.received)) == (0, ["1", "4", "5"], 5)
    assert "Budget: $0.000054 of" in live.stderr
    assert studio.replay(changed).replies == live.replies


def test_a_sidecars_folder_replays(studio, provider, tmp_path):
    with Sidecar(tmp_path / "sidecar", provider, MAX_COST_USD="0.25") as sidecar:
        provider.replies({"data": [{"embedding": [0.5]}], "usage": {"cost": 0}})
        calls = [{"path": "/api/v1/embeddings", "body": {"model": "e", "input": "x"}}]
        sidecar.http.post(calls[0]["path"], json=calls[0]["body"])
        provider.replies(billed(0.1))
        calls += [asks(CHAT, model=MODEL, logprobs=True, stream=stream) for stream in (False, True, False, False)]
        first = [sidecar.chat(**call["body"]) for call in calls[1:]]
    again = studio.replay(calls, file=str(sidecar.data_dir))
    assert again.statuses == [400, *(reply.status_code for reply in first)] == [400, 200, 200, 429, 429]
    assert (json.loads(again.replies[1][1]), "Hi there" in again.replies[2][1], again.replies[2][1][-14:]) == (
        first[0].json(),
        True,
        "data: [DONE]\n\n",
    )
    assert "only the size of an embedding" in again.stderr


def kept(*requests):
    return [
        CapturedCall(record(str(n)), lambda each=each: json.dumps(each).encode(), lambda: b"{}")
        for n, each in enumerate(requests)
    ]


def takes(recorded, asked, fields=(), with_defaults=True):
    matcher = RequestMatcher(kept(recorded), MatchNormalizer.from_options(fields, (), with_defaults=with_defaults))
    return matcher.take(ROUTE, json.dumps(asked, indent=1).encode()) is not None


def test_a_nonce_in_the_first_system_block_does_not_matter():
    one, other = (
        {"system": [{"text": f"x-anthropic-billing-header: cc_version=2; cch={nonce};"}]}
        for nonce in ("1a2b3", "4c5d6")
    )
    assert (takes(one, other), takes(one, other, with_defaults=False)) == (True, False)


def test_the_order_of_fields_does_not_matter_and_named_ones_may_differ():
    assert takes({"a": 1, "b": [{"c": 1, "d": 1}]}, {"b": [{"d": 1, "c": 1}], "a": 1})
    assert [
        takes({"b": [{"c": 1}]}, {"b": [{"c": 2}]}, [field]) for field in ("b.*.c", "b[0].c", "b.0", "b.1.c", "c")
    ] == [True] * 3 + [False] * 2


def test_an_items_id_is_ignored_unless_it_is_all_that_the_item_says():
    def with_ids(**item):
        return takes(*({"input": [item | {"id": name}]} for name in "ab"))

    assert (with_ids(type="message", content="Hi"), with_ids(type="item_reference")) == (True, False)


def test_forms_differ_by_their_content_and_not_by_their_boundary():
    def form(boundary, prompt):
        body = b"--%s\r\n\r\n%s\r\n--%s--" % (boundary, prompt, boundary)
        return PrivacyFilter.create(EXACT).request(ModelRequest(body, None, {}, boundary)).text

    assert form(b"first", b"a cat") == form(b"second", b"a cat") != form(b"first", b"a dog")


def test_a_miss_in_a_long_line_shows_the_place():
    text = prose(5000, 1)
    matcher = RequestMatcher(kept({"messages": ["x"]}, {"messages": ["a", f"{text} before"]}), MatchNormalizer([], []))
    lines = list(matcher.explain(ROUTE, json.dumps({"messages": ["a", f"{text} after"]}).encode()))
    assert lines[:2] == ["The nearest is call 2 of 2.", "It first differs in messages[1]:"]
    assert [(line[:4], line.split()[-1], len(line) < 200) for line in lines[-2:]] == [
        ("-...", 'before"', True),
        ("+...", 'after"', True),
    ]


@given(
    st.lists(st.sampled_from(["data: {", '"the same long start"', "\n\n", "\r\n", "\n", "\u00e9", "x"])).map("".join)
)
def test_a_stream_unfolds_to_what_it_was(stream):
    frames = json.loads(json.dumps(encode_stream(stream)))
    assert (decode_stream(frames), decoded_size(frames)) == (stream, len(stream))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    requests = [{"messages": [prose(700, turn) for turn in range(turns)]} for turns in (1, 2, 3)]
    return (
        tmp_path_factory.mktemp("recording") / "run.cfr",
        b"".join(encode_recording(CapturedRun(kept(*requests)))),
        requests,
    )


def test_a_recording_that_git_has_given_other_line_ends_reads_the_same(recording):
    path, data, requests = recording
    path.write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n")
    run = read_recording(path)
    assert ([json.loads(call.request()) for call in run.calls], run.warnings) == (requests, [])


def test_a_changed_byte_costs_only_the_call_on_its_line(tmp_path):
    requests = [{"messages": [prose(700, number)]} for number in range(4)]
    path, random = tmp_path / "run.cfr", Random(1)
    lines = list(encode_recording(CapturedRun(kept(*requests), is_masked=True)))
    for index, line in enumerate(lines):
        others = [request for number, request in enumerate(requests, 1) if number != index]
        for offset in {*range(min(24, len(line) - 1)), len(line) - 1, *random.sample(range(len(line)), 25)}:
            for byte in {1, 10, 48, random.randrange(33, 256)} - {line[offset]}:
                if index == 0 and 10 in (byte, line[offset]):
                    continue  # the first line must end where it did
                path.write_bytes(
                    b"".join([*lines[:index], line[:offset], bytes([byte]), line[offset + 1 :], *lines[index + 1 :]])
                )
                run = read_recording(path)
                assert [json.loads(call.request()) for call in run.calls] == others, (index, offset, byte)
                number = index + 1 + ((offset, byte) == (0, 10))  # after an empty line
                assert (f"line {number} " in run.warnings[0], run.is_masked) == (True, True)


def test_later_turns_are_kept_and_never_get_another_calls_content(recording):
    path, whole, requests = recording
    first, _, *rest = lines = whole.splitlines(True)
    path.write_bytes(b"".join([first, lines[1][:100] + b"\n", *rest]))
    run = read_recording(path)
    assert [json.loads(call.request()) for call in run.calls] == [{"_missing": True}] * 2
    assert "of its bodies are missing" in run.warnings[1]
    path.write_bytes(b"".join(lines[:3]) + lines[3][:100])
    run = read_recording(path)
    assert [json.loads(call.request()) for call in run.calls] == requests[:2]
    assert ("line 4 is torn" in run.warnings[0], "no last line" in run.warnings[1]) == (True, True)
    path.write_bytes(b"".join([first, *rest]))
    assert "line 2 is torn" in read_recording(path).warnings[0]
    path.write_bytes(whole[:10])
    with pytest.raises(ConfigError, match="not a recording"):
        read_recording(path)
