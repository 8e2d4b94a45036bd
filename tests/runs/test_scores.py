"""Which trials count in a job's mean, and which a rerun repeats."""

import pytest

from counterfoil.runs.scores import fault, mean_reward, needs_rerun, score
from counterfoil.store.jobs.rows import TrialRow


def trial(error_type=None, reward=None, task="sums", status=None):
    status = status or ("failed" if error_type else "succeeded")
    return TrialRow("job", 1, "a", "codex", "m", task, 1, status, reward=reward, error_type=error_type)


@pytest.mark.parametrize(
    ("row", "whose", "counts_as", "is_an_error"),
    [
        (trial(reward=0), None, 0, False),
        (trial("AgentTimeoutError", 1), "agent", 1, False),
        (trial("AgentTimeoutError"), "agent", 0, False),
        (trial("BudgetExceeded"), "agent", 0, False),
        (trial("WorkerLost"), "infrastructure", None, True),
        (trial("SandboxBuildFailedError"), "infrastructure", None, True),
        (trial("AgentNotInstalledError"), "infrastructure", None, True),
        (trial("VerifierNetworkError", 0), "infrastructure", None, True),
        (trial("MemoryLimitError", 0), "infrastructure", None, True),  # as the last release stored it
        (trial("Cancelled", 0, status="cancelled"), "user", None, True),
        (trial(status="cancelled"), "user", None, True),
    ],
)
def test_only_what_the_agent_earned_is_scored_and_only_the_rest_is_an_error(row, whose, counts_as, is_an_error):
    assert (fault(row), score(row)) == (whose, counts_as)
    assert needs_rerun(row, errors_only=True, has_new_cap=False) == is_an_error
    assert needs_rerun(row, errors_only=False, has_new_cap=False)


def test_a_new_cap_makes_errors_only_repeat_what_the_old_one_stopped_but_not_a_timeout():
    rows = trial("BudgetExceeded"), trial("AgentTimeoutError")
    assert [needs_rerun(row, errors_only=True, has_new_cap=True) for row in rows] == [True, False]


def test_a_task_that_lost_an_attempt_weighs_as_much_as_any_other():
    rows = [trial(reward=1), trial("WorkerLost"), trial(reward=0, task="other"), trial(reward=0, task="other")]
    assert mean_reward(rows) == 0.5
    assert mean_reward(rows[1:2]) is None
