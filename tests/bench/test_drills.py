"""The drill and the soak are too long for the suite. Their verdicts must be able to fail."""

from collections import Counter
from decimal import Decimal

from bench import drill_verdicts as verdicts
from bench.drill_faults import FAULTS
from bench.soak import Sample, growing
from bench.traffic import ANSWERED, Outcome


def at(second, result=ANSWERED):
    return Outcome("key", "node", second, second + 0.1, result, [])


def test_a_cache_that_fills_is_flat_and_a_leak_is_not():
    assert growing([Sample(mb, 35, 16) for mb in (150, 170, 180, 181, 179, 181)]) == []
    assert growing([Sample(150 + 2 * part, 35 + 2 * part, 16) for part in range(6)]) == ["Memory, MB", "Open files"]


def test_a_cap_must_hold_and_run_out_after_its_fault_began():
    def holds(billed, *outcomes):
        return verdicts.of_cap("key", Decimal(1), Decimal(billed), 10, outcomes).is_good

    assert holds("1", at(11, "budget_exceeded"))
    assert not holds("1.000001", at(11, "budget_exceeded"))
    assert not holds("1", at(9, "budget_exceeded"), at(11, "budget_exceeded"))
    assert not holds("1", at(11))


def test_a_rate_limit_is_excused_only_while_the_database_is_down():
    outage = [verdicts.Spell(next(fault for fault in FAULTS if fault.stops_database), 10, 20)]
    calls = [at(0), at(1), at(2, "rate_limit_exceeded"), at(15), at(62)]
    assert verdicts.of_rate(2, outage, calls).is_good
    assert not verdicts.of_rate(2, outage, [*calls, at(40)]).is_good


def test_a_fault_that_nobody_saw_and_a_row_too_few_or_too_many_fail():
    spell = verdicts.Spell(FAULTS[0], 10, 20)
    for second, took_effect in (15, True), (25, False):
        [finding] = verdicts.of_faults([spell], [at(second, sign) for sign in spell.fault.signs])
        assert finding.is_good == took_effect
    assert [verdicts.of_rows(Counter(rows)).is_good for rows in ([1, 1], [1, 0], [1, 2], [])] == [True] + 3 * [False]
