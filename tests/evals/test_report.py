"""`counterfoil runs report` on Harbor's job directories."""

import json
import re
import shutil

import pytest

from tests.support import launcher
from tests.support.evals import write_job, write_trial

CRASH = "EnvironmentStartTimeoutError"


@pytest.fixture
def report(tmp_path):
    return lambda *args: launcher.run(["runs", "report", *map(str, args)], tmp_path, {"HOME": str(tmp_path)})


@pytest.fixture
def figures(report):
    def figures(*args):
        done = report(*args, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return figures


def having(found, **expected):
    assert {name: found[name] for name in expected} == expected


def tasks(*rewards):
    return {f"task-{number:02}": [reward] for number, reward in enumerate(rewards)}


def test_tasks_weigh_the_same_and_an_infrastructure_failure_is_no_score(tmp_path, figures):
    write_job(tmp_path / "job", {"a": [1, 1, 1, 0], "b": [0, 0.5, CRASH], "c": [CRASH]})

    result = figures("job", "--k", "1,2,3")

    [agent] = result["agents"]
    having(agent, agent="coder", model="openai/m", tasks=3, trials=8, scored=6, mean_reward=0.5)
    having(agent, pass_at={"1": 0.375, "2": 0.5, "3": None}, infrastructure_errors=2, mean_duration_ms=240_000)
    having(agent, cost_usd=2.0, cost_per_solved_usd=pytest.approx(2 / 3), cost_source="claimed")
    assert agent["failures"] == [{"cause": CRASH, "fault": "infrastructure", "trials": 2}]
    assert agent["ci95"][0] < 0.5 < agent["ci95"][1]
    assert [(each["task"], sorted(each["rewards"])) for each in result["tasks"]] == [
        ("a", [0, 1, 1, 1]),
        ("b", [0, 0.5]),
        ("c", []),
    ]
    assert result["baseline"] is None
    having(figures("job", "--pass-reward", "0.5")["agents"][0], pass_at={"1": 0.625, "2": 1}, solved=4)


@pytest.mark.parametrize(
    ("reward", "fields", "scored", "fault"),
    [
        (1, {"error": "AgentTimeoutError"}, 1, "agent"),
        (0, {"error": "RateLimitError"}, 0, "infrastructure"),
        (0, {"error": "RateLimitError", "reward_valid": True}, 1, "agent"),
        (0, {"error": "VendorError"}, 1, "agent"),
        (None, {"error": "VendorError"}, 0, "infrastructure"),
        (None, {"error": "CancelledError"}, 0, "user"),
        (
            0,
            {"step_results": [{"exception_info": {"exception_type": name}} for name in ("AgentTimeoutError", CRASH)]},
            0,
            "infrastructure",
        ),
        (
            0,
            {
                "exception_info": {
                    "exception_type": "NonZeroAgentExitCodeError",
                    "exception_message": "Command failed (exit 137): x",
                }
            },
            0,
            "infrastructure",
        ),
    ],
)
def test_only_the_agents_own_failures_count(tmp_path, figures, reward, fields, scored, fault):
    write_trial(tmp_path / "job", "a", reward, **fields)

    [agent] = figures("job")["agents"]

    having(agent, scored=scored, mean_reward=reward if scored else None)
    assert [each["fault"] for each in agent["failures"]] == [fault]


def test_an_unknown_cost_is_not_0(tmp_path, figures, report):
    write_job(tmp_path / "job", {"a": [1, 1]}, agent="silent", cost=None)
    write_trial(tmp_path / "job", "a", 1, cost=None)
    steps = [{"agent_result": {"cost_usd": cost}} for cost in (0.1, 0.2)]
    write_trial(tmp_path / "job", "b", 1, agent_result=None, step_results=steps)

    coder, silent = figures("job")["agents"]

    having(coder, cost_usd=0.3, cost_per_solved_usd=0.3, unknown_cost_trials=1)
    having(silent, cost_usd=None, cost_per_solved_usd=None)
    assert re.search(r"\$0\.30\+ \(claimed\).*\n.* unknown +unknown", report("job").stdout)


def test_each_metric_is_reported_and_one_can_be_chosen(tmp_path, figures, report):
    write_job(tmp_path / "job", {"a": [{"tests": 1, "style": 0.5}], "b": [{"tests": 0, "style": 0.25}]})

    [agent] = figures("job")["agents"]

    assert {name: each["mean"] for name, each in agent["metrics"].items()} == {"style": 0.375, "tests": 0.5}
    having(agent, mean_reward=None, scored=2)
    having(figures("job", "--metric", "tests")["agents"][0], mean_reward=0.5, solved=1)
    assert report("job", "--fail-under", "0").returncode == 1
    assert "They have: style, tests." in report("job", "--metric", "test").stderr


def test_tidied_merged_and_damaged_directories_are_read(tmp_path, figures):
    job = write_job(tmp_path / "jobs/first", {"a": [1], "b": [0]})
    (job / "result.json").write_text('{"n_total_trials": 6}')
    cut, unfinished = write_trial(job, "c", 1), write_trial(job, "d", 1)
    (cut / "result.json").write_text('{"task_name": "c", "agen')
    (unfinished / "result.json").rename(unfinished / "config.json")
    (job / "notes").mkdir()
    shutil.copytree(next(job.glob("a__*")), tmp_path / "jobs/second/copy")
    saved = write_trial(tmp_path / "jobs/second", "b", 1) / "result.json"
    saved.write_text(saved.read_text(), encoding="utf-8-sig", newline="\r\n")

    result = figures("jobs")

    having(result["agents"][0], trials=3, mean_reward=0.75)
    assert result["missing_trials"] == 4
    assert [warning.split(": ")[:2] for warning in result["warnings"]] == [
        [f"jobs/first/{cut.name}", "its result.json is damaged"],
        [f"jobs/first/{unfinished.name}", "it has no result.json."],
        ["jobs/first", "2 of the job's 6 trials did not run, or were removed."],
    ]
    assert figures("jobs/second", "jobs/first", job)["agents"] == result["agents"]


def test_tasks_of_two_datasets_that_share_a_name_stay_apart(tmp_path, figures):
    write_job(tmp_path / "job", {"1": [1, 1, 1]}, source="maths", task_checksum="aa")
    write_job(tmp_path / "job", {"1": [0]}, source="code", task_checksum="bb")

    assert [(each["task"], each["mean_reward"]) for each in figures("job")["tasks"]] == [("code/1", 0), ("maths/1", 1)]


def test_a_trial_that_was_graded_again_counts_once(tmp_path, figures):
    write_trial(tmp_path / "job", "a", 0, id="first")
    write_trial(tmp_path / "regrade", "a", 1, config={"source_trial": {"trial_id": "first"}})

    having(figures("job", "regrade")["agents"][0], trials=1, mean_reward=1)


def test_a_baseline_is_paired_by_task(tmp_path, figures):
    write_job(tmp_path / "old", {"a": [1, 1], "b": [0], "c": [1], "d": [1], "gone": [0]}, agent="previous")
    write_job(tmp_path / "new", {"a": [1, 0], "b": [1, 1], "c": [1], "d": [CRASH], "added": [1]})

    result = figures("new", "--baseline", "old")

    having(result["baseline"], difference=pytest.approx(0.5 / 3), regressed=["a"], improved=["b"], tasks=3)
    assert "the comparison leaves out 3 of 6 tasks" in result["warnings"][-1]


def test_one_agents_gain_does_not_hide_anothers_regression(tmp_path, report):
    for agent, old, new in (("falls", 1, 0), ("rises", 0, 1)):
        write_job(tmp_path / "old", tasks(*[old] * 12), agent=agent)
        write_job(tmp_path / "new", tasks(*[new] * 12), agent=agent)

    done = report("new", "--baseline", "old", "--fail-on-regression", "--json")

    assert done.returncode == 1
    assert [each.split()[0] for each in json.loads(done.stdout)["failed_gates"]] == ["falls"]


@pytest.mark.parametrize(
    ("rewards", "minimum", "reason"),
    [
        ((0.1, 0.7), 0.4, None),  # whose mean is a little less in floating point
        ((1, 0), 0.51, "0.5 is under 0.51"),
        ((1, 1, 1, CRASH), 0.75, None),
        ((1, CRASH, CRASH), 0.5, "too many trials have no score"),
        ((CRASH,), 0, "there is no mean reward"),
    ],
)
def test_fail_under(tmp_path, report, rewards, minimum, reason):
    done = report(write_job(tmp_path / "job", tasks(*rewards)), "--fail-under", minimum)

    assert done.returncode == bool(reason)
    assert reason in done.stderr if reason else "Failed" not in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ([1, 0], [1, 0], None),
        ([1] * 20 + [0] * 20, [0] * 3 + [1] * 19 + [0] * 18, None),
        ([1] * 40, [0] * 10 + [1] * 30, "more than chance explains"),
        ([1, 1, 1], [1, 1, 0], "it takes 10 tasks"),
        ([1] * 40, [CRASH] + [1] * 39, None),
        ([1] * 40, [CRASH] * 20 + [1] * 20, "too many trials have no score"),
        ([1, CRASH, CRASH], [1, 0, 0], "the baseline has no score for most"),
        ([CRASH], [1], "no task has a score both"),
    ],
)
def test_fail_on_regression(tmp_path, report, old, new, reason):
    write_job(tmp_path / "old", tasks(*old))

    done = report(write_job(tmp_path / "new", tasks(*new)), "--baseline", "old", "--fail-on-regression")

    assert done.returncode == bool(reason)
    assert reason in done.stderr if reason else "Failed" not in done.stderr


@pytest.mark.parametrize("gate", [("--fail-under", "0.5"), ("--baseline", "old", "--fail-on-regression")])
def test_a_job_that_was_cut_short_passes_no_gate(tmp_path, report, gate):
    write_job(tmp_path / "old", tasks(*[1] * 20))
    write_job(tmp_path / "new", tasks(1, 1))
    assert report("new", *gate).returncode == 0

    (tmp_path / "new/result.json").write_text('{"n_total_trials": 20}')

    assert report("new", *gate).returncode == 1


def test_names_stay_text_in_a_terminal_and_in_markdown(tmp_path, report):
    name = "a|b <img> @team\x1b[2J"
    write_job(tmp_path / "old", {name: [1]}, agent=name)
    write_job(tmp_path / "new", {name: [0]}, agent=name)

    table, markdown = (report("new", "--baseline", "old", *more).stdout for more in ((), ("--markdown",)))

    assert "\x1b" not in table + markdown
    assert r"| a\|b \<img\> @&#8203;team\\x1b\[2J | 0.000 (1/1) |" in markdown


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nowhere"], "nowhere is not a directory"),
        (["empty"], "empty holds no Harbor trials"),
        (["job", "--baseline", ""], "empty string"),
        (["job", "--k", "0"], "--k: must be whole numbers"),
        (["job", "--fail-under", "nan"], "must be a number"),
        (["job", "--fail-on-regression"], "needs a --baseline"),
        (["job", "--url", "http://127.0.0.1:1"], "every argument is a directory"),
        (["job", "--json", "--markdown"], "Choose one"),
        (["harbor-job-0123456789abcdef"], "There is no key"),
    ],
)
def test_a_mistake_exits_with_2(tmp_path, report, args, message):
    write_job(tmp_path / "job", tasks(1))
    (tmp_path / "empty").mkdir()

    done = report(*args)

    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
