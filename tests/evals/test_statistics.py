"""The intervals and pass@k, against published values and in a seeded simulation."""

import random
from itertools import combinations
from math import comb

import pytest

from counterfoil.evals.statistics import difference_interval, mean_interval, pass_at_k
from tests.support.evals import REWARDS, coverages


def test_scores_of_0_and_1_get_wilsons_interval():
    # The examples of Newcombe (1998). Few tasks get the continuity correction.
    assert mean_interval([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert mean_interval([0] * 20) == pytest.approx((0, 0.2005), abs=1e-4)
    assert mean_interval([1] + [0] * 28) == pytest.approx((0.0018, 0.1963), abs=1e-4)


def test_pairs_of_0_and_1_get_tangos_interval():
    # A textbook example: two surveys of the same 1,600 voters.
    pairs = [(1, 1)] * 794 + [(1, 0)] * 86 + [(0, 1)] * 150 + [(0, 0)] * 570
    assert difference_interval(pairs) == pytest.approx((-0.0589, -0.0213), abs=2e-4)


def test_scores_on_another_scale_get_students_interval():
    assert mean_interval([10, 20, 30]) == pytest.approx((-4.841, 44.841), abs=1e-3)
    assert mean_interval(range(1, 12)) == pytest.approx((6 - 2.2281, 6 + 2.2281), abs=1e-3)
    assert difference_interval([(11, 1), (22, 2), (33, 3)]) == pytest.approx((-4.841, 44.841), abs=1e-3)
    assert mean_interval([7]) is None


def test_an_interval_holds_its_estimate_and_is_never_a_point():
    rng = random.Random(1)
    for _ in range(500):
        choices = rng.choice([(0,), (1,), (0.5,), (0, 1), (0, 1 / 3, 1), (0.2, 0.21)])
        pairs = [(rng.choice(choices), rng.choice(choices)) for _ in range(rng.choice([1, 2, 5, 40]))]
        low, high = mean_interval([new for new, _ in pairs])
        assert 0 <= low <= sum(new for new, _ in pairs) / len(pairs) <= high <= 1
        assert low < high
        low, high = difference_interval(pairs)
        assert -1 <= low <= sum(new - old for new, old in pairs) / len(pairs) <= high <= 1
        assert low < high


def test_pass_at_k_is_the_part_of_all_draws_that_hold_a_pass():
    for trials, passes, k in [(5, 0, 3), (5, 2, 1), (6, 2, 3), (5, 4, 2), (4, 1, 4)]:
        draws = combinations([True] * passes + [False] * (trials - passes), k)
        assert pass_at_k(trials, passes, k) == pytest.approx(sum(map(any, draws)) / comb(trials, k))


@pytest.mark.parametrize("gains", [(None,), (0, 0.2)], ids=["mean", "difference"])
@pytest.mark.parametrize("kind", REWARDS)
def test_intervals_cover_the_true_value(kind, gains):
    enough, few = coverages(kind, (30, 60), gains, runs=500), coverages(kind, (3, 15), gains, runs=500)

    assert 0.93 <= sum(enough) / len(enough) <= 0.97
    assert min(enough) >= 0.91  # 93%, less twice the sampling error of 500 runs
    assert min(few) >= 0.93
