"""Where a job stands in each of its phases."""

from collections.abc import Iterable
from typing import NamedTuple

from counterfoil.services.jobs.history import CANCELLED
from counterfoil.store.jobs.events import JobEvent
from counterfoil.wire.jsontext import JsonObject

_PHASES = ("admission", "credentials", "materialize", "agent", "artifacts")


class Phase(NamedTuple):
    name: str
    state: str  # started, finished, failed or cancelled. If it has not begun: waiting, or skipped for good
    details: JsonObject


def phases_of(status: JsonObject, events: Iterable[JobEvent]) -> list[Phase]:
    latest = {event.data["phase"]: event.data for event in events if event.name == "phase"}
    if "agent" in latest:
        latest["agent"] = _of_all_trials(status)
    begun = [place for place, name in enumerate(_PHASES) if name in latest]
    phases = []
    for place, name in enumerate(_PHASES):
        details = latest.get(
            name, {"state": "skipped" if status["finished_at"] or place < max(begun, default=0) else "waiting"}
        )
        phases.append(Phase(name, "cancelled" if details.get("error_type") == CANCELLED else details["state"], details))
    return phases


def _of_all_trials(status: JsonObject) -> JsonObject:
    trials = status["result"]["trials"]
    ended = [trial for trial in trials if trial["status"] not in ("queued", "running")]
    if len(ended) < len(trials):
        return {"state": "started", "ended": len(ended), "of": len(trials)}
    if unlucky := next((trial for trial in trials if trial["status"] != "succeeded"), None):
        return {
            "state": "failed",
            "error_type": CANCELLED if unlucky["status"] == "cancelled" else unlucky["error_type"],
        }
    return {"state": "finished", "duration_ms": status["timings"]["run_ms"]}
