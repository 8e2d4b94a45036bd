"""Reads what Harbor left in a job directory, and makes that directory safe to publish."""

import mmap
import os
import re
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from counterfoil.core.clock import to_us
from counterfoil.runs.harbor.job import HarborJob, Outcome
from counterfoil.runs.harbor.plugin.control import COMPLAINT, OUT_OF_DISK, OUT_OF_MEMORY
from counterfoil.runs.harbor.process import ProcessExit

PHASES = ("environment_setup", "agent_setup", "agent_execution", "verifier")
_LARGEST_RESULT = 32 << 20
_LONGEST_ERROR = 2000
_MOST_REWARDS = 100
_CAUSES = {
    "RateLimitError": "A model call was refused with status 429, by a budget or a rate limit. ",
    "AuthenticationError": "A model call was refused for its key. ",
}


class _Span(Struct):
    started_at: datetime | None = None
    finished_at: datetime | None = None


class _Failure(Struct):
    exception_type: str
    exception_message: str


class _Verdict(Struct):
    rewards: dict[str, float] | None = None


class _Result(Struct):
    exception_info: _Failure | None = None
    verifier_result: _Verdict | None = None
    environment_setup: _Span | None = None
    agent_setup: _Span | None = None
    agent_execution: _Span | None = None
    verifier: _Span | None = None
    step_results: "list[_Result] | None" = None


def mask_keys(folder: Path, keys: re.Pattern[bytes]) -> None:
    """An agent may have printed its key or saved it."""
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if path.is_symlink() or not path.stat().st_size:
                continue
            with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
                for start, end in map(re.Match.span, keys.finditer(content)):
                    content[start:end] = b"*" * (end - start)


def read_outcome(job: HarborJob, ending: ProcessExit, sandbox: str) -> Outcome:
    result = _read(job.trial.folder)
    parts = [result, *(result.step_results or [])] if result else []
    rewards = (result and result.verifier_result and result.verifier_result.rewards) or {}
    reward = rewards.get("reward", next(iter(rewards.values())) if len(rewards) == 1 else None)
    failure = next((part.exception_info for part in parts if part.exception_info), None)
    error_type, error = _error(job, ending, failure, has_result=result is not None)
    if error and job.trial.key:
        error = error.replace(job.trial.key, "***")
    kept = {name[:200]: rewards[name] for name in list(rewards)[:_MOST_REWARDS]}
    return Outcome(reward, kept, error_type, error and _shortened(error), _phases(parts), sandbox)


def _read(folder: Path) -> _Result | None:
    for path in folder.glob("*/result.json"):
        with path.open("rb") as file:
            try:
                return msgspec.json.decode(file.read(_LARGEST_RESULT), type=_Result)
            except msgspec.DecodeError as error:
                return _Result(_Failure("HarborError", f"The trial's result.json cannot be read: {error}"))
    return None


def _error(
    job: HarborJob, ending: ProcessExit, failure: _Failure | None, has_result: bool
) -> tuple[str | None, str | None]:
    settings = job.settings
    if ending.stopped and (failure or not has_result):
        return "CancelledError", "The trial was stopped."
    if ending.overdue:
        return "TrialTimeoutError", f"The trial took longer than trial_seconds allows ({settings.trial_seconds:g} s)."
    if OUT_OF_MEMORY in ending.news:
        return "MemoryLimitError", f"The sandbox used more than {job.memory_mb} MB, so its processes were killed."
    if failure and OUT_OF_DISK in ending.news:
        return "DiskLimitError", f"The sandbox's files filled the {settings.disk_mb} MB that disk_mb allows."
    unkeyed = (
        "No provider serves its model, so no key was leased. " if job.agent.protocols and not job.trial.key else ""
    )
    if failure:
        return failure.exception_type, unkeyed + _in_plain_words(failure)
    if not has_result:
        reason = ending.last_words.rpartition(COMPLAINT)[2] or "it ended without a word."
        return "HarborError", f"{unkeyed}Harbor did not run the task: {reason}"
    return None, None


def _in_plain_words(failure: _Failure) -> str:
    """Harbor's own would quote the instruction, the agent's output or the provider's text."""
    kind, message = failure.exception_type, failure.exception_message
    cause = next((cause for ending, cause in _CAUSES.items() if kind.endswith(ending)), "")
    if kind == "RewardFileNotFoundError":
        return "The tests wrote no /logs/verifier/reward.txt or reward.json. See test-stdout.txt in the artifacts."
    if failed := re.search(r"Command failed \(exit (-?\d+)\)", message):
        return f"{cause}The agent ended with status {failed[1]}. See exception.txt and agent/ in the artifacts."
    if message.startswith("litellm."):
        return f"{cause or 'A model call failed. '}See the run's calls in the log, and exception.txt in the artifacts."
    return message


def _shortened(error: str) -> str:
    return (
        error if len(error) <= _LONGEST_ERROR else f"{error[: _LONGEST_ERROR // 2]} … {error[-_LONGEST_ERROR // 2 :]}"
    )


def _phases(parts: list[_Result]) -> dict[str, tuple[int, int]]:
    """In a task of several steps, a phase lasts from its first start to its last end."""
    phases = {}
    for name in PHASES:
        spans = [span for part in parts if (span := getattr(part, name)) and span.started_at and span.finished_at]
        if spans:
            phases[name] = to_us(spans[0].started_at), to_us(spans[-1].finished_at)
    return phases
