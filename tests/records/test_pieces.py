import json

from hypothesis import given
from hypothesis import strategies as st

from counterfoil.records.masking import Masker
from counterfoil.records.pieces import Splitter
from counterfoil.records.secret_names import SecretNames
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
    piece = Splitter(None).split(body)
    assert (piece.whole(), piece.size) == (body, len(body))


def test_adding_or_dropping_turns_makes_few_new_pieces():
    splitter = Splitter(None)
    known = all_pieces(splitter.split(conversation(0, 1000)))
    for changed in (conversation(0, 1002), conversation(7, 1000)):
        new = [text for digest, text in all_pieces(splitter.split(changed)).items() if digest not in known]
        assert sum(len(text) + 32 * text.count(b"\0") for text in new) < 4000


def test_only_new_content_is_masked():
    masked = []

    class Counting(Masker):
        def json(self, data):
            masked.append(len(data))
            return super().json(data)

    splitter = Splitter(Counting(SecretNames("")))
    splitter.split(conversation(0, 200))
    assert sum(masked) > 90_000
    masked.clear()
    splitter.split(conversation(0, 202))
    assert sum(masked) < 1200
