import json

from hypothesis import given
from hypothesis import strategies as st

from counterfoil.records.blobs import BodySplitter
from tests.support.records import prose

LONG_TEXT = st.builds(lambda text, times: text * times, st.text(max_size=8) | st.just("\ud83d"), st.integers(1, 200))
VALUES = st.recursive(
    st.none() | st.integers() | LONG_TEXT,
    lambda inner: (
        st.builds(lambda some, times: some * times, st.lists(inner, max_size=4), st.integers(1, 12))
        | st.dictionaries(st.text(max_size=4), inner, max_size=4)
    ),
    max_leaves=12,
)


def new_splitter(masked=None):
    """It notes the size of each text that it would mask."""

    def mask(text):
        if masked is not None:
            masked.append(len(text))
        return text

    return BodySplitter(mask, needs_its_name=lambda _: False)


def all_pieces(piece):
    return {piece.digest: piece.text} | {
        digest: text for child in piece.children for digest, text in all_pieces(child).items()
    }


def conversation(first, last):
    messages = [{"role": "user", "content": prose(40 if turn % 2 else 900, turn)} for turn in range(first, last)]
    return json.dumps({"model": "m", "messages": messages}).encode()


@given(VALUES, st.sampled_from([None, 0, 2]), st.booleans())
def test_the_pieces_give_back_the_exact_bytes(value, indent, escaped):
    body = json.dumps({"value": value}, indent=indent, ensure_ascii=escaped).encode(errors="backslashreplace")
    piece = new_splitter().split(body)
    assert (piece.assemble(), piece.size) == (body, len(body))


@given(st.lists(st.lists(st.sampled_from([1, 12, "a", "b" * 200, {}, [1]]), max_size=6), max_size=6))
def test_what_a_splitter_remembers_changes_no_result(endings):
    splitter = new_splitter()
    for ending in endings:
        body = json.dumps({"messages": [prose(9000, 1), *ending]}).encode()
        piece = splitter.split(body)
        assert (piece.assemble(), piece.digest) == (body, new_splitter().split(body).digest)


def test_adding_or_dropping_turns_makes_few_new_pieces():
    splitter = new_splitter()
    known = all_pieces(splitter.split(conversation(0, 1000)))
    for changed in (conversation(0, 1002), conversation(7, 1000)):
        new = [text for digest, text in all_pieces(splitter.split(changed)).items() if digest not in known]
        assert sum(len(text) + 32 * text.count(b"\0") for text in new) < 4000


def test_only_new_content_is_masked():
    masked = []
    splitter = new_splitter(masked)
    splitter.split(conversation(0, 200))
    assert sum(masked) > 90_000
    masked.clear()
    splitter.split(conversation(0, 202))
    assert sum(masked) < 1200
