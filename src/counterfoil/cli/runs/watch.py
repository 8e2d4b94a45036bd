"""How costs, rewards and events are put.

Follows a job's events to its end, across lost connections.

The live display of a job. It has the same few lines however many trials there are.

Shows a job as it goes, in the form that suits the output.

How a job ended, and what to do next.
"""

import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

from aiohttp import StreamReader
from rich.console import Console, ConsoleOptions, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table as Grid
from rich.text import Text

from counterfoil.cli.runs.client import JOBS, ApiClient, ServerUnavailable
from counterfoil.cli.terminal import Table, about_dollars, counted, duration, print_json, printable, say
from counterfoil.core.errors import CounterfoilError
from counterfoil.wire.jsontext import JsonObject


def cost(usage: JsonObject) -> str:
    """With ~ if a part is estimated, and with + if a part is unknown."""
    if (usd := usage["cost_usd"]) is None or (usage["unpriced_requests"] and not usd):
        return "unknown"
    amount = about_dollars(usd, 3)
    return f"{'~' * bool(usage['estimated_requests'])}{amount}{'+' * bool(usage['unpriced_requests'])}"


def cost_notes(usages: list[JsonObject]) -> list[str]:
    notes = {
        "estimated_requests": "~ The cost of {:,} of the calls is an estimate.",
        "unpriced_requests": "+ The cost of {:,} of the calls is unknown, and is not counted.",
    }
    return [note.format(count) for name, note in notes.items() if (count := sum(usage[name] for usage in usages))]


def reward(value: float | None) -> str | None:
    return None if value is None else f"{value:.3f}"


def clock(ms: float) -> str:
    minutes, seconds = divmod(round(ms / 1000), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def one_line(text: str, longest: int = 300) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= longest else f"{line[: longest - 3]}...")


def trial_name(agent: str, task: str, attempt: int) -> str:
    return one_line(f"{agent} on {task}{f', attempt {attempt}' * (attempt > 1)}")


def subject(event: JsonObject) -> str:
    """Of an event of the phase `agent`."""
    if "index" not in event:
        return one_line(event.get("model", "the agent"))
    return f"{event['index']}/{event['of']} {trial_name(event['agent'], event['task'], event['attempt'])}"


def event_line(event: JsonObject) -> str:
    facts: list[Any] = [
        event.get("error_type"),
        event.get("reward") is not None and f"reward {event['reward']:g}",
        event.get("model_key_leased") is False and "no provider serves the model, so there is no key",
        event.get("after_failure") and "after a failure",
        duration(event.get("duration_ms")),
    ]
    about = subject(event) if event["phase"] == "agent" else ""
    details = one_line(", ".join(filter(None, facts)))
    return printable(f"{event['phase']:<13}{event['state']:<10}{': '.join(filter(None, (about, details)))}".rstrip())


async def follow(server: ApiClient, job_id: str, take: Callable[[JsonObject], None]) -> JsonObject:
    """Hands over each event once, and gives `done`."""
    last = -1

    async def listen() -> JsonObject:
        nonlocal last
        headers = {"last-event-id": str(last)} if last >= 0 else {}
        async with server.request("GET", f"{JOBS}/{job_id}/events", "text/event-stream", headers=headers) as reply:
            async for event in _events_in(reply.content):
                if event["event"] == "done":
                    return event
                if event["id"] > last:
                    last = event["id"]
                    take(event)
        raise ServerUnavailable(f"{server.url} ended the stream.")

    return await server.with_retry(listen)


async def _events_in(lines: StreamReader) -> AsyncIterator[JsonObject]:
    fields: dict[bytes, bytes] = {}
    async for line in lines:
        if line not in (b"\n", b"\r\n"):
            name, _, value = line.partition(b":")
            fields[name] = value.strip()
        elif b"data" in fields:
            yield _event(fields)
            fields = {}


def _event(fields: dict[bytes, bytes]) -> JsonObject:
    try:
        return {"id": int(fields.get(b"id", 0)), "event": fields[b"event"].decode(), **json.loads(fields[b"data"])}
    except (KeyError, TypeError, ValueError):
        raise CounterfoilError("The server sent an event that cannot be read.") from None


_PHASES = ("admission", "credentials", "materialize", "agent", "artifacts")
_MARKS = {None: ("·", "dim"), "started": ("▸", "bold cyan"), "finished": ("✓", "green"), "failed": ("✗", "red")}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MOST_ROWS = 6


class ProgressView:
    """Events say what is happening, and the status, which is asked for now and then, what it has cost."""

    def __init__(self, status: JsonObject) -> None:
        self._states: dict[str, str] = {}
        self._running: dict[int, str] = {}
        self._ended: dict[int, str] = {}
        self._last_failure = ""
        self._trials = 0
        self.show(status)

    def show(self, status: JsonObject) -> None:
        self._status = status
        self._began = time.monotonic() - status["timings"]["total_ms"] / 1000

    def take(self, event: JsonObject) -> None:
        if event["event"] != "phase":
            return
        if event["phase"] == "agent":
            self._take_trial(event)
            return
        self._states[event["phase"]] = event["state"]
        if event["phase"] == "artifacts" and "agent" in self._states:
            self._states["agent"] = "failed" if event.get("after_failure") else "finished"

    def _take_trial(self, event: JsonObject) -> None:
        number, self._trials, self._states["agent"] = event.get("index", 1), event.get("of", 1), "started"
        if event["state"] == "started":
            self._running[number] = subject(event)
            self._ended.pop(number, None)  # its worker was lost, and it is run again
            return
        self._running.pop(number, None)
        self._ended[number] = event["state"]
        if event["state"] == "failed":
            self._last_failure = f"{subject(event)}: {one_line(event.get('error_type', ''))}"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        elapsed = clock((time.monotonic() - self._began) * 1000)
        spent = f"  {elapsed}  cost so far {cost(self._status['usage'])}"
        yield _line((one_line(self._status["job_id"]), "bold"), spent)
        marks = ((phase, *_MARKS.get(self._states.get(phase), _MARKS[None])) for phase in _PHASES)
        yield _line(*((f"{mark} {phase}  ", style) for phase, mark, style in marks))
        if self._trials:
            yield self._progress()
        result = self._status["result"] or {"trials": [], "agents": []}
        yield from self._running_trials(result["trials"])
        yield from _agents(result["agents"])
        if self._last_failure:
            yield _line(("Last failure: ", "red"), self._last_failure)

    def _progress(self) -> Grid:
        failed = Counter(self._ended.values())["failed"]
        tally = _line(f"{len(self._ended):,} of {self._trials:,} ended", (f", {failed:,} failed" * bool(failed), "red"))
        return _grid([ProgressBar(self._trials, len(self._ended), width=30), tally])

    def _running_trials(self, trials: list[JsonObject]) -> Iterator[RenderableType]:
        spin = _SPINNER[int(time.monotonic() * 8) % len(_SPINNER)]
        for number, name in islice(self._running.items(), _MOST_ROWS):
            spent = f"  {cost(trials[number - 1]['usage'])}" if trials else ""
            yield _line((spin, "cyan"), f" {name}", (spent, "dim"))
        yield from _more(len(self._running), "running")


def _agents(agents: list[JsonObject]) -> Iterator[RenderableType]:
    rows: list[list[RenderableType]] = [
        [
            _line(one_line(agent["name"], 40)),
            _line(("reward ", "dim"), reward(agent["mean_reward"]) or "-"),
            _line(("cost ", "dim"), cost(agent["usage"])),
        ]
        for agent in agents[:_MOST_ROWS]
    ]
    yield _grid(*rows)
    yield from _more(len(agents), "agents")


def _more(count: int, what: str) -> Iterator[Text]:
    if count > _MOST_ROWS:
        yield _line((f"  and {count - _MOST_ROWS:,} more {what}", "dim"))


def _grid(*rows: list[RenderableType]) -> Grid:
    grid = Grid.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    return grid


def _line(*parts: str | tuple[str, str]) -> Text:
    """Rich reads no markup in a Text."""
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


Form = Literal["text", "json lines", "json"]

_EXIT_CODES = {"succeeded": 0, "failed": 1, "cancelled": 3}
_FRAME_SECONDS = 0.125


async def watch_to_the_end(server: ApiClient, job_id: str, form: Form) -> int:
    """Gives the exit code."""
    path = f"{JOBS}/{job_id}"
    status = await server.get(path)
    try:
        done = await _follow(server, status, form)
        status = await server.get(path)
    except (asyncio.CancelledError, ServerUnavailable):
        watch, cancel = server.command("watch", job_id), server.command("cancel", job_id)
        say(f"The job was not cancelled.\n  Watch it:  {watch}\n  Cancel it: {cancel}")
        raise
    if form == "text":
        print_summary(server, status)
    else:
        print_json(status if form == "json" else done | status, one_line=form == "json lines")
    return _EXIT_CODES[status["status"]]


async def _follow(server: ApiClient, status: JsonObject, form: Form) -> JsonObject:
    def print_event(event: JsonObject) -> None:
        if form == "json lines":
            print_json(event, one_line=True)
        elif form == "text" and event["event"] == "phase":
            print(event_line(event), flush=True)

    console = Console()
    if form != "text" or not sys.stdout.isatty() or console.is_dumb_terminal:
        return await follow(server, status["job_id"], print_event)
    board = ProgressView(status)
    # Drawn on this loop and not by Rich's thread, which would read the board while an event changes it.
    with Live(board, console=console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty()) as live:
        chores = asyncio.create_task(_draw(live)), asyncio.create_task(_poll(server, status["job_id"], board))
        try:
            return await follow(server, status["job_id"], board.take)
        finally:
            for chore in chores:
                chore.cancel()


async def _draw(live: Live) -> None:
    while True:
        live.refresh()
        await asyncio.sleep(_FRAME_SECONDS)


async def _poll(server: ApiClient, job_id: str, board: ProgressView) -> None:
    """The status of a large job is slow to make, so it is asked for less often."""
    took = 0.0
    while True:
        await asyncio.sleep(min(max(1, 20 * took), 30))
        began = time.monotonic()
        with suppress(CounterfoilError):  # the event stream reports a server that is away
            board.show(await server.once("GET", f"{JOBS}/{job_id}"))
        took = time.monotonic() - began


_FIGURES = ("TRIALS", "FAILED", "REWARD", "CALLS", "COST")
_MOST_LISTED = 20


def print_summary(server: ApiClient, job: JsonObject) -> None:
    result = job["result"] or {"agents": [], "trials": []}
    trials, ms = result["trials"], job["timings"]["total_ms"]
    ending = "was cancelled" if job["status"] == "cancelled" else job["status"]
    took = duration(ms) if ms < 60_000 else clock(ms)
    print(printable(f"\n{job['job_id']} {ending} after {took}. Cost: {cost(job['usage'])}"))
    failed = [trial for trial in trials if trial["status"] == "failed"]
    if job["error"] and not _is_told_by(failed, job["error"]):
        print(printable(job["error"]))
    if trials:
        print()
        Table("AGENT", *_FIGURES, numeric=_FIGURES).print(map(_figures, result["agents"]))
    for note in cost_notes([job["usage"]]):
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
    return agent["name"], trials, failed, reward(agent["mean_reward"]), calls, cost(agent["usage"])


def _reason(trial: JsonObject) -> str:
    return one_line(": ".join(filter(None, (trial["error_type"], trial["error"]))))


def _outcome(trial: JsonObject) -> str:
    return f"reward {reward(trial['reward']) or '-'}, cost {cost(trial['usage'])}"


def _list(heading: str, trials: list[JsonObject], detail: Callable[[JsonObject], str]) -> None:
    if trials:
        print(f"\n{heading}:")
    for trial in trials[:_MOST_LISTED]:
        name = trial_name(trial["name"], trial["task"], trial["attempt"])
        print(f"  {one_line(trial['trial_id'])}, {name}: {detail(trial)}")
    if len(trials) > _MOST_LISTED:
        print(f"  And {len(trials) - _MOST_LISTED:,} more. `watch --json` has them all.")


def _print_next_steps(server: ApiClient, job: JsonObject, trials: list[JsonObject]) -> None:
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
