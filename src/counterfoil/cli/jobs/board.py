"""The live display of a job. It has the same few lines however many trials there are."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from counterfoil.cli.jobs import words
from counterfoil.wire.jsontext import JsonObject

_PHASES = ("admission", "credentials", "materialize", "agent", "artifacts")
_MARKS = {None: ("·", "dim"), "started": ("▸", "bold cyan"), "finished": ("✓", "green"), "failed": ("✗", "red")}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MOST_ROWS = 6


class Board:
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
            self._running[number] = words.subject(event)
            self._ended.pop(number, None)  # its worker was lost, and it is run again
            return
        self._running.pop(number, None)
        self._ended[number] = event["state"]
        if event["state"] == "failed":
            self._last_failure = f"{words.subject(event)}: {words.one_line(event.get('error_type', ''))}"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        elapsed = words.clock((time.monotonic() - self._began) * 1000)
        spent = f"  {elapsed}  cost so far {words.cost(self._status['usage'])}"
        yield _line((words.one_line(self._status["job_id"]), "bold"), spent)
        marks = ((phase, *_MARKS.get(self._states.get(phase), _MARKS[None])) for phase in _PHASES)
        yield _line(*((f"{mark} {phase}  ", style) for phase, mark, style in marks))
        if self._trials:
            yield self._progress()
        result = self._status["result"] or {"trials": [], "agents": []}
        yield from self._running_trials(result["trials"])
        yield from _agents(result["agents"])
        if self._last_failure:
            yield _line(("Last failure: ", "red"), self._last_failure)

    def _progress(self) -> Table:
        failed = Counter(self._ended.values())["failed"]
        tally = _line(f"{len(self._ended):,} of {self._trials:,} ended", (f", {failed:,} failed" * bool(failed), "red"))
        return _grid([ProgressBar(self._trials, len(self._ended), width=30), tally])

    def _running_trials(self, trials: list[JsonObject]) -> Iterator[RenderableType]:
        spin = _SPINNER[int(time.monotonic() * 8) % len(_SPINNER)]
        for number, name in islice(self._running.items(), _MOST_ROWS):
            spent = f"  {words.cost(trials[number - 1]['usage'])}" if trials else ""
            yield _line((spin, "cyan"), f" {name}", (spent, "dim"))
        yield from _more(len(self._running), "running")


def _agents(agents: list[JsonObject]) -> Iterator[RenderableType]:
    rows: list[list[RenderableType]] = [
        [
            _line(words.one_line(agent["name"], 40)),
            _line(("reward ", "dim"), words.reward(agent["mean_reward"]) or "-"),
            _line(("cost ", "dim"), words.cost(agent["usage"])),
        ]
        for agent in agents[:_MOST_ROWS]
    ]
    yield _grid(*rows)
    yield from _more(len(agents), "agents")


def _more(count: int, what: str) -> Iterator[Text]:
    if count > _MOST_ROWS:
        yield _line((f"  and {count - _MOST_ROWS:,} more {what}", "dim"))


def _grid(*rows: list[RenderableType]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    return grid


def _line(*parts: str | tuple[str, str]) -> Text:
    """Rich reads no markup in a Text."""
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")
