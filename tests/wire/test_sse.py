import itertools

from hypothesis import given
from hypothesis import strategies as st

from counterfoil.wire import sse

lines = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=8).map(str.encode)
payloads = st.lists(st.lists(lines, min_size=1, max_size=3), max_size=5)


@given(payloads, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.sets(st.integers(0, 200)))
def test_events_survive_any_cutting(events, line_end, cuts):
    stream = b"".join(b"".join(b"data: " + line + line_end for line in event) + line_end for event in events)
    edges = [0, *sorted(cuts), len(stream) + 200]
    framer = sse.SseFramer()
    batches = [framer.feed(stream[start:end]) for start, end in itertools.pairwise(edges)] + [framer.flush()]
    assert b"".join(batches) == stream
    assert [data for batch in batches for data in sse.event_data(batch)] == [b"\n".join(event) for event in events]


@given(st.lists(st.sampled_from([b"\n", b"\r", b"data:", b"x", b":"])).map(b"".join))
def test_splitting_loses_no_byte(stream):
    assert b"".join(sse.split_events(stream)) == stream
