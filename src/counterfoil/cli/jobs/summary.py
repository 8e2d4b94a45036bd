"""How a job ended, and what to do next."""

from collections.abc import Callable

from counterfoil.cli.jobs import words
from counterfoil.cli.jobs.server import Server
from counterfoil.cli.terminal import Table, counted, duration, printable
from counterfoil.wire.jsontext import JsonObject

_FIGURES = ("TRIALS", "FAILED", "REWARD", "CALLS", "COST")
_MOST_LISTED = 20


def print_summary(server: Server, job: JsonObject) -> None:
    result = job["result"] or {"agents": [], "trials": []}
    trials, ms = result["trials"], job["timings"]["total_ms"]
    ending = "was cancelled" if job["status"] == "cancelled" else job["status"]
    took = duration(ms) if ms < 60_000 else words.clock(ms)
    print(printable(f"\n{job['job_id']} {ending} after {took}. Cost: {words.cost(job['usage'])}"))
    failed = [trial for trial in trials if trial["status"] == "failed"]
    if job["error"] and not _is_told_by(failed, job["error"]):
        print(printable(job["error"]))
    if trials:
        print()
        Table("AGENT", *_FIGURES, numeric=_FIGURES).print(map(_figures, result["agents"]))
    for note in words.cost_notes([job["usage"]]):
        print(note)
    _list("Failed", failed, _reason)
    _list("Stopped by a cap", [trial for trial in trials if trial["stopped_by_budget"]], _outcome)
    _list("Clamped (a cap lowered a call's output limit)", [trial for trial in trials if trial["clamped"]], _outcome)
    if cancelled := sum(trial["status"] == "cancelled" for trial in trials):
        print(f"\n{counted(cancelled, 'trial')} did not run to the end.")
    if not job["content_absence"]:
        _print_next_steps(server, job, trials)


def _is_told_by(failed: list[JsonObject], error: str) -> bool:
    """The job's error is usually that of its first failed trial."""
    return bool(failed) and error.endswith(failed[0]["error"] or "")


def _figures(agent: JsonObject) -> tuple[object, ...]:
    trials, failed, calls = (f"{count:,}" for count in (agent["trials"], agent["failed"], agent["usage"]["requests"]))
    return agent["name"], trials, failed, words.reward(agent["mean_reward"]), calls, words.cost(agent["usage"])


def _reason(trial: JsonObject) -> str:
    return words.one_line(": ".join(filter(None, (trial["error_type"], trial["error"]))))


def _outcome(trial: JsonObject) -> str:
    return f"reward {words.reward(trial['reward']) or '-'}, cost {words.cost(trial['usage'])}"


def _list(heading: str, trials: list[JsonObject], detail: Callable[[JsonObject], str]) -> None:
    if trials:
        print(f"\n{heading}:")
    for trial in trials[:_MOST_LISTED]:
        name = words.trial_name(trial["name"], trial["task"], trial["attempt"])
        print(f"  {words.one_line(trial['trial_id'])}, {name}: {detail(trial)}")
    if len(trials) > _MOST_LISTED:
        print(f"  And {len(trials) - _MOST_LISTED:,} more. `watch --json` has them all.")


def _print_next_steps(server: Server, job: JsonObject, trials: list[JsonObject]) -> None:
    errors = sum(trial["status"] != "succeeded" for trial in trials)
    zeros = sum(each["status"] == "succeeded" and each["reward"] is not None and each["reward"] <= 0 for each in trials)
    rerun, steps = ("submit", "--rerun", job["job_id"]), {}
    if errors or zeros:
        which = " or ".join(["did not succeed"] * bool(errors) + ["scored 0"] * bool(zeros))
        steps[f"Rerun the {counted(errors + zeros, 'trial')} that {which}"] = server.command(*rerun)
    if errors and zeros:
        steps[f"Rerun only the {errors:,} that did not succeed"] = server.command(*rerun, "--errors-only")
    if job["started_at"]:
        steps["Get its files"] = server.command("download", job["job_id"])
    if steps:
        print()
    for purpose, command in steps.items():
        print(printable(f"{purpose}:\n  {command}"))
    if any(trial["stopped_by_budget"] for trial in trials):
        caps = "--budget" if job["kind"] == "agent" else "--budget or --trial-budget"
        print(f"A rerun has the same caps, unless {caps} gives a new one.")
