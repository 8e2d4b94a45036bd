"""Works out how a trial ended, from Harbor's result, its process and its connections."""

import re
from collections.abc import Iterable
from itertools import islice

from counterfoil.formats.harbor import TrialFailure, TrialResult, read_trial_result
from counterfoil.runs.harbor.job import HarborJob, Outcome
from counterfoil.runs.harbor.network import SETTING, Attempt
from counterfoil.runs.harbor.plugin.control import ERROR_PREFIX, OUT_OF_DISK, OUT_OF_MEMORY
from counterfoil.runs.harbor.process import ProcessExit

_MAX_ERROR_CHARS = 2000
MAX_REWARDS = 100
_CAUSES = {
    "RateLimitError": "A model call was refused with status 429, by a budget or a rate limit. ",
    "AuthenticationError": "A model call was refused for its key. ",
}
# What programs that ignore the proxy print when they find no network.
_NO_NETWORK = re.compile(
    rb"Temporary failure (?:in name resolution|resolving)|Could not resolve host|Network is unreachable"
    rb"|EAI_AGAIN|ENETUNREACH",
    re.IGNORECASE,
)
_MAX_SEARCHED_BYTES = 16 << 20
_IF_NOT_NEEDED = 'If the tests need no network, set network_mode = "no-network" under [verifier] in task.toml.'


def read_outcome(job: HarborJob, process: ProcessExit, attempts: Iterable[Attempt], sandbox: str) -> Outcome:
    path = next(job.trial.directory.glob("*/result.json"), None)
    result = read_trial_result(path) if path else TrialResult()
    error_type, error = (
        _exceeded_limit(job, process, result.failure, has_result=path is not None)
        or _missing_network(job, result, attempts)
        or _harbors_error(job, process, result.failure, has_result=path is not None)
        or (None, None)
    )
    if error and job.trial.key:
        error = error.replace(job.trial.key, "***")
    rewards = {name[:200]: value for name, value in islice(result.rewards.items(), MAX_REWARDS)}
    return Outcome(result.reward, rewards, error_type, error and _shortened(error), result.phases, sandbox)


def _exceeded_limit(
    job: HarborJob, process: ProcessExit, failure: TrialFailure | None, has_result: bool
) -> tuple[str, str] | None:
    settings = job.settings
    if process.stopped and (failure or not has_result):
        return "CancelledError", "The trial was stopped."
    if process.overdue:
        return "TrialTimeoutError", f"The trial took longer than trial_seconds allows ({settings.trial_seconds:g} s)."
    if OUT_OF_MEMORY in process.messages:
        return "MemoryLimitError", f"The sandbox used more than {job.memory_mb} MB, so its processes were killed."
    if failure and OUT_OF_DISK in process.messages:
        return "DiskLimitError", f"The sandbox's files filled the {settings.disk_mb} MB that disk_mb allows."
    return None


def _missing_network(job: HarborJob, result: TrialResult, attempts: Iterable[Attempt]) -> tuple[str, str] | None:
    """Report tests that were denied a host. The reward plays no part: dropping only the zeros would raise the mean."""
    spans = [span for part in result.step_results or [result] if (span := part.phases.get("verifier"))]
    denied = dict.fromkeys(
        f"{attempt.target} ({attempt.verdict})"
        for attempt in attempts
        if attempt.verdict not in ("allowed", "not allowed by the task")
        and any(start <= attempt.at_us <= end for start, end in spans)
    )
    if denied:
        problem = f"The tests could not reach {', '.join(islice(denied, 10))}. The operator lists hosts in {SETTING}."
        return "VerifierNetworkError", f"{problem} {_IF_NOT_NEEDED}"
    if job.requirements.tests_may_use_network and (message := _network_error_in_output(job)):
        problem = f'The tests printed "{message}". A sandbox reaches other hosts only through $HTTPS_PROXY.'
        return "VerifierNetworkError", f"{problem} {_IF_NOT_NEEDED}"
    return None


def _network_error_in_output(job: HarborJob) -> str | None:
    for pattern in "*/verifier/test-stdout.txt", "*/steps/*/verifier/test-stdout.txt":
        for path in filter(lambda path: path.is_file(), job.trial.directory.glob(pattern)):
            with path.open("rb") as file:
                if found := _NO_NETWORK.search(file.read(_MAX_SEARCHED_BYTES)):
                    return found[0].decode()
    return None


def _harbors_error(
    job: HarborJob, process: ProcessExit, failure: TrialFailure | None, has_result: bool
) -> tuple[str, str] | None:
    hint = "No provider serves its model, so no key was leased. " if job.agent.protocols and not job.trial.key else ""
    if failure:
        return failure.exception_type, hint + _safe_message(failure)
    if not has_result:
        reason = process.output_tail.rpartition(ERROR_PREFIX)[2] or "it exited with no output."
        return "HarborError", f"{hint}Harbor did not run the task: {reason}"
    return None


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
