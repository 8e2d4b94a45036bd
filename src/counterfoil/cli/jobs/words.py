"""How costs, rewards and events are put."""

from typing import Any

from counterfoil.cli.terminal import about_dollars, duration, printable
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
