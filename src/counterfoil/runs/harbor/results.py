"""Turns what Harbor left behind into a trial's outcome, and makes its files safe to publish."""

import mmap
import os
import re
from itertools import islice
from pathlib import Path

from counterfoil.formats.harbor import TrialFailure, TrialResult, read_trial_result
from counterfoil.runs.harbor.job import HarborJob, Outcome
from counterfoil.runs.harbor.plugin.control import ERROR_PREFIX, OUT_OF_DISK, OUT_OF_MEMORY
from counterfoil.runs.harbor.process import ProcessExit

_MAX_ERROR_CHARS = 2000
_MAX_REWARDS = 100
_CAUSES = {
    "RateLimitError": "A model call was refused with status 429, by a budget or a rate limit. ",
    "AuthenticationError": "A model call was refused for its key. ",
}


def mask_keys(directory: Path, keys: re.Pattern[bytes]) -> None:
    """Overwrite every key in a directory's files, since an agent may have printed or saved its key."""
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names):
            if path.is_symlink() or not path.stat().st_size:
                continue
            with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
                for start, end in map(re.Match.span, keys.finditer(content)):
                    content[start:end] = b"*" * (end - start)


def read_outcome(job: HarborJob, process: ProcessExit, sandbox: str) -> Outcome:
    path = next(job.trial.directory.glob("*/result.json"), None)
    result = read_trial_result(path) if path else TrialResult()
    error_type, error = _error(job, process, result.failure, has_result=path is not None)
    if error and job.trial.key:
        error = error.replace(job.trial.key, "***")
    rewards = {name[:200]: value for name, value in islice(result.rewards.items(), _MAX_REWARDS)}
    return Outcome(result.reward, rewards, error_type, error and _shortened(error), result.phases, sandbox)


def _error(
    job: HarborJob, process: ProcessExit, failure: TrialFailure | None, has_result: bool
) -> tuple[str | None, str | None]:
    settings = job.settings
    if process.stopped and (failure or not has_result):
        return "CancelledError", "The trial was stopped."
    if process.overdue:
        return "TrialTimeoutError", f"The trial took longer than trial_seconds allows ({settings.trial_seconds:g} s)."
    if OUT_OF_MEMORY in process.messages:
        return "MemoryLimitError", f"The sandbox used more than {job.memory_mb} MB, so its processes were killed."
    if failure and OUT_OF_DISK in process.messages:
        return "DiskLimitError", f"The sandbox's files filled the {settings.disk_mb} MB that disk_mb allows."
    hint = "No provider serves its model, so no key was leased. " if job.agent.protocols and not job.trial.key else ""
    if failure:
        return failure.exception_type, hint + _safe_message(failure)
    if not has_result:
        reason = process.output_tail.rpartition(ERROR_PREFIX)[2] or "it exited with no output."
        return "HarborError", f"{hint}Harbor did not run the task: {reason}"
    return None, None


def _safe_message(failure: TrialFailure) -> str:
    """Describe a failure without Harbor's text, which may quote the instruction, the agent or the provider."""
    kind, message = failure.exception_type, failure.exception_message
    cause = next((cause for suffix, cause in _CAUSES.items() if kind.endswith(suffix)), "")
    if kind == "RewardFileNotFoundError":
        return "The tests wrote no /logs/verifier/reward.txt or reward.json. See test-stdout.txt in the artifacts."
    if failed := re.search(r"Command failed \(exit (-?\d+)\)", message):
        return f"{cause}The agent ended with status {failed[1]}. See exception.txt and agent/ in the artifacts."
    if message.startswith("litellm."):
        return f"{cause or 'A model call failed. '}See the run's calls in the log, and exception.txt in the artifacts."
    return message


def _shortened(error: str) -> str:
    half = _MAX_ERROR_CHARS // 2
    return error if len(error) <= _MAX_ERROR_CHARS else f"{error[:half]} … {error[-half:]}"
