"""A bundle proves which entries belong in it, also when the clock has jumped, and damage costs only what is damaged."""

import re

import pytest

from counterfoil.core.clock import DAY_US, now_us, to_datetime
from counterfoil.evidence import bundles
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.records.record import Caller
from tests.ledger.test_bundles import as_subtree, calls_in, joined, lines_of
from tests.support.ledger import billed, bundle_of, by_hand, kept_from, open_signer, sweep, verified, verified_bundle
from tests.support.records import bodies, write


@pytest.fixture
def ledger(database):
    """Calls 0, 2, 4, 6 and 8 are of the run `mine`. Entry N + 1 is call N."""
    open_signer(database)
    for number in range(10):
        fields = {"run": "theirs", "caller": Caller(2, 2, "rival")} if number % 2 else {"run": "mine"}
        write(
            database,
            [billed(f"call-{number}", days=40 * (number < 2), bodies=bodies(f"text {number}", number), **fields)],
        )
    return database


@pytest.mark.parametrize("run", ["mine", "session-of-mine"])
def test_no_call_can_be_taken_out_of_a_runs_bundle(ledger, run):
    bundle = bundle_of(ledger, run=run, bodies=False)
    assert (b"theirs" in bundle, b"rival" in bundle) == (False, False)
    assert "They are all that were stored" in verified_bundle(bundle).established[1]
    header, *lines = lines_of(bundle)
    for hidden in (line for line in lines if line["type"] == "entry"):
        for disguise in [as_subtree(hidden)] + [{name: hidden[name] for name in ("type", "index", "leaf")}] * (
            "usage" in hidden
        ):
            forged = [disguise if line is hidden else line for line in lines]
            for line in forged:
                if line["type"] == "proof" and disguise["type"] == "subtree":
                    forged[forged.index(line)] = line | {
                        "entries": [at for at in line["entries"] if at != hidden["index"]]
                    }
            with pytest.raises(Tampered):
                verified_bundle(joined([header, *forged]))


def test_a_bundle_cannot_be_passed_off_as_one_of_version_1(ledger):
    header, *lines = lines_of(bundle_of(ledger, run="mine"))
    kept = [line for line in lines if line["type"] not in ("export", "proof")]
    old = [as_subtree(line) if line.get("index", 0) >= 9 else line for line in kept]
    with pytest.raises(Tampered, match="record of its export was taken out"):
        verified_bundle(joined([header | {"version": 1}, *old]))


@pytest.mark.parametrize("hidden", [1, 5, 9])
def test_an_operator_who_signs_a_bundle_without_a_call_is_found_out(ledger, monkeypatch, hidden):
    find_run = bundles.find_run

    def without_it(*args):
        run = find_run(*args)
        return run._replace(positions=[position for position in run.positions if position != hidden])

    monkeypatch.setattr(bundles, "find_run", without_it)
    bundle = bundle_of(ledger, run="mine")
    if hidden != 9:  # no later call names the last one
        with pytest.raises(Tampered, match=f"entry {hidden}, is left out"):
            verified_bundle(bundle)
    with pytest.raises(Tampered, match="bundle that lacks some of the run's records"):
        verified(ledger)


@pytest.mark.parametrize("number", [0, 4, 8])
def test_a_call_that_was_moved_to_another_run_fails_the_bundle(ledger, number):
    by_hand(ledger, f"UPDATE usage_records SET correlation_id = 'other' WHERE request_id = 'call-{number}'")
    with pytest.raises(Tampered, match=f"Entry {number + 1}: its usage record is gone"):
        verified_bundle(bundle_of(ledger, run="mine"))


def test_a_runs_bundle_says_that_retention_took_some_of_it(ledger):
    sweep(ledger)
    report = verified_bundle(bundle := bundle_of(ledger, run="mine", bodies=True))
    assert calls_in(bundle) == ["call-2", "call-4", "call-6", "call-8"]
    assert any("It had more, and a purge removed them" in line for line in report.not_established)
    verified(ledger)


@pytest.mark.parametrize("later_calls", [0, 2])
@pytest.mark.parametrize("jump_days", [365, -365])
def test_a_periods_bundle_has_its_calls_although_the_clock_jumped(ledger, monkeypatch, caplog, jump_days, later_calls):
    start = to_datetime(now_us()).isoformat()
    write(ledger, [billed("before")])
    with monkeypatch.context() as patch:
        patch.setattr("counterfoil.store.ledger.tree.now_us", lambda: now_us() + jump_days * DAY_US)
        write(ledger, [billed("during", days=-jump_days)])
    after = [f"after-{number}" for number in range(later_calls)]
    write(ledger, map(billed, after))
    bundle = bundle_of(ledger, start_date=start, end_date=to_datetime(now_us()).isoformat())
    assert calls_in(bundle) == ["before", "during", *after]
    assert caplog.text.count("The clock went back") == 1
    for report in (verified_bundle(bundle), verified(ledger)):
        assert "clock went back there" in "".join(report.not_established)
    assert calls_in(bundle_of(ledger, end_date="2001-01-01")) == []
    lines = lines_of(bundle)
    with pytest.raises(Tampered):
        verified_bundle(joined(as_subtree(line) if '"during"' in line.get("usage", "") else line for line in lines))


def test_nodes_whose_clocks_disagree_do_not_record_a_step_at_every_turn(ledger, monkeypatch):
    for number in range(6):
        monkeypatch.setattr(
            "counterfoil.store.ledger.tree.now_us", lambda late=number % 2: now_us() + (1 - late) * DAY_US
        )
        write(ledger, [billed(f"turn-{number}")])
    assert verified(ledger).clock_steps == [12]


def damage_report(data, trust):
    with pytest.raises((Tampered, Unverifiable)) as failure:
        verified_bundle(data, trust)
    report = "\n".join(failure.value.__notes__)
    return report, int(re.search(r"signed by the given key: (\d+)", report)[1])


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("query", [{"run": "mine"}, {}])
def test_damage_to_any_line_costs_at_most_the_record_on_it(ledger, monkeypatch, query):
    monkeypatch.setattr(bundles, "_ENTRIES_PER_PROOF", 3)
    trust = kept_from(ledger)
    lines = bundle_of(ledger, **query, bodies=True, kept_size=11).splitlines(keepends=True)
    records = sum(b'"usage":' in line for line in lines)
    for number, line in enumerate(lines):
        before, after = b"".join(lines[:number]), b"".join(lines[number + 1 :])
        is_record = b'"usage":' in line
        for place in (0, len(line) // 3, len(line) - 4):
            report, held = damage_report(before + line[:place] + b"\0" + line[place + 1 :] + after, trust)
            assert f"Line {number + 1} cannot be read" in report
            if b'"type":"piece"' in line:
                assert "only its request or its response is damaged" in report
            else:
                assert held == records - is_record, report
        if is_record:
            assert (
                damage_report(before + line.replace(b"POST", b"PUT").replace(b"LOCAL", b"PUT") + after, trust)[1]
                == records - 1
            )
            assert damage_report(before + line[:-1] + b" " + after, trust)[1] == records
            assert damage_report(before + line, trust)[1] == (before + line).count(b'"usage":')
