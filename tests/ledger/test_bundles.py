import json
from base64 import b64decode, b64encode

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from counterfoil.core.clock import now_us, to_datetime
from counterfoil.core.errors import HttpError
from counterfoil.ledger.checkpoint import Signer
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.merkle import leaf_hash
from counterfoil.ledger.verifier import TrustAnchors
from counterfoil.logs.retention import Erasure, RetentionService
from counterfoil.records.record import Labels
from counterfoil.store.database import open_database
from tests.support.ledger import bundle_of, kept_from, open_signer, verified_bundle
from tests.support.records import bodies, operator, prose, record, write
from tests.support.sizes import size


class History:
    """Three batches of 30 calls, of three runs. One call is erased afterwards."""

    def __init__(self, folder):
        self.database = open_database(folder, None, create=True)
        self.trust, self.moments = TrustAnchors(open_signer(self.database).key), []
        for batch in range(3):
            write(self.database, map(self.call, range(30 * batch, 30 * batch + 30)))
            self.moments.append(to_datetime(now_us()).isoformat())
            if not batch:
                self.kept = kept_from(self.database)
        RetentionService(operator(self.database), lambda _: None).erase(Erasure(request_id="call-33"))
        self.period = bundle_of(self.database, start_date=self.moments[0], end_date=self.moments[1], bodies=True)

    @staticmethod
    def call(number):
        content = bodies(
            {"messages": [{"content": prose(600, text)} for text in ("shared", number)]}, f"reply {number}"
        )
        return record(f"call-{number}", timestamp_us=now_us(), labels=Labels(f"run-{number % 3}", ""), bodies=content)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return History(tmp_path_factory.mktemp("bundles"))


def lines_of(bundle):
    return [json.loads(line) for line in bundle.splitlines()]


def joined(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def as_subtree(entry):
    return {"type": "subtree", "level": 0, "hash": b64encode(leaf_hash(b64decode(entry["leaf"]))).decode()}


def calls_in(bundle):
    return [json.loads(line["usage"])["request_id"] for line in lines_of(bundle) if "usage" in line]


def test_a_runs_bundle_holds_its_records_and_nothing_of_the_others(history):
    bundle = bundle_of(history.database, run="run-0", bodies=True)
    assert calls_in(bundle) == [f"call-{number}" for number in range(0, 90, 3)]
    assert [text in bundle for text in (b"run-1", b"reply 40", b"reply 42")] == [False, False, True]
    assert bundle.count(prose(600, "shared").encode()) == 1
    report = verified_bundle(bundle, history.trust)
    assert (report.records, [each.purge.reason for each in report.purges]) == (30, ["erasure"])
    assert any("all that were stored for the run" in line for line in report.established)
    header, *rest = lines_of(bundle)
    with pytest.raises(Tampered, match="not of the run"):
        verified_bundle(joined([header | {"run": "run-1"}, *rest]))


def test_a_periods_bundle_holds_all_that_was_written_in_it(history):
    assert calls_in(history.period) == [f"call-{number}" for number in range(30, 60)]
    assert "is left out" in verified_bundle(history.period, history.kept).established[1]
    quiet = bundle_of(history.database, start_date="2001-01-01", end_date="2001-12-31")
    assert (calls_in(quiet), verified_bundle(quiet).records) == ([], 0)


@pytest.mark.parametrize("index", [31, 45, 60])
def test_an_entry_cannot_be_left_out_of_a_period(history, index):
    lines = lines_of(history.period)
    (entry,) = [line for line in lines if line.get("index") == index]
    disguises = [
        [],
        [as_subtree(entry)],
        *([{name: value for name, value in entry.items() if name != part}] for part in ("usage", "row", "content")),
    ]
    for disguise in disguises:
        with pytest.raises(Tampered, match=rf"Entr(y|ies from) {index}\b"):
            verified_bundle(joined(each for line in lines for each in (disguise if line is entry else [line])))


@pytest.mark.parametrize("end", ["start_us", "end_us"])
def test_a_period_cannot_be_passed_off_as_a_longer_one(history, end):
    header, *rest = lines_of(history.period)
    with pytest.raises(Tampered):
        verified_bundle(joined([header | {"period": header["period"] | {end: None}}, *rest]))


def test_a_changed_or_missing_body_is_found(history):
    without = b"".join(line for line in history.period.splitlines(keepends=True) if b"reply 40" not in line)
    for changed in (history.period.replace(b"reply 40", b"reply 41"), without):
        with pytest.raises(Tampered, match=r"call-40\): its request or its response"):
            verified_bundle(changed)


@pytest.mark.parametrize("text", ["forged", "forged \0"])
def test_content_that_no_record_vouches_for_is_refused(history, text):
    *lines, end = lines_of(history.period)
    with pytest.raises(Tampered, match="belongs to none"):
        verified_bundle(joined([*lines, {"type": "piece", "text": text}, end]))


def test_a_runs_bundle_must_hold_some_of_it(history):
    header, *rest = lines_of(bundle_of(history.database, run="run-1"))
    hidden = [as_subtree(line) if "usage" in line else line for line in rest]
    with pytest.raises(Tampered, match="no record of the run"):
        verified_bundle(joined([header, *hidden]))


def test_another_keys_bundle_is_refused(history):
    with pytest.raises(Tampered, match="not signed by the given key"):
        verified_bundle(history.period, TrustAnchors(Signer(history.trust.key.name, bytes(32)).key))


def test_a_bundle_can_be_made_to_fit_a_kept_checkpoint(history):
    late = {"start_date": history.moments[2]}
    with pytest.raises(Unverifiable, match="exported with that --checkpoint"):
        verified_bundle(bundle_of(history.database, **late), history.kept)
    report = verified_bundle(bundle_of(history.database, **late, kept_size=history.kept.kept.size), history.kept)
    assert report.established[0] == "The first 31 entries are those of the saved checkpoint."


@given(st.data())
@settings(max_examples=size(60, full=150))
def test_a_bundle_that_is_cut_short_cannot_be_checked(history, data):
    line_ends = [place + 1 for place, byte in enumerate(history.period[:-1]) if byte == 10]
    size = data.draw(st.integers(0, len(history.period) - 2) | st.sampled_from(line_ends))
    with pytest.raises(Unverifiable):
        verified_bundle(history.period[:size])


@given(st.data())
@settings(max_examples=size(120, full=400))
def test_no_changed_byte_after_the_header_passes(history, data):
    changed = bytearray(history.period)
    place = data.draw(st.integers(changed.index(b"\n"), len(changed) - 2))
    assume(changed[place + 1] != ord("="))  # base64 ignores the low bits of the character before its padding
    changed[place] ^= data.draw(st.integers(1, 255))
    with pytest.raises((Tampered, Unverifiable)):
        verified_bundle(bytes(changed), history.trust)


def test_a_bundle_that_an_editor_has_saved_gives_the_same_result(history):
    saved = b"\xef\xbb\xbf" + history.period.replace(b"\n", b"\r\n") + b"\r\n"
    assert (
        verified_bundle(saved) == verified_bundle(joined(lines_of(history.period))) == verified_bundle(history.period)
    )


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ({"run": "none"}, 404),
        ({"run": ""}, 422),
        ({"run": "run-1", "end_date": "2030-01-01"}, 422),
        ({"start_date": "2030-01-02", "end_date": "2030-01-01"}, 422),
    ],
)
def test_a_bundle_of_nothing_is_refused(history, query, status):
    with pytest.raises(HttpError) as refusal:
        bundle_of(history.database, **query)
    assert refusal.value.status == status
