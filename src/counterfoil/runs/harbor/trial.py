"""Runs a trial as one `harbor run`, in the first sandbox engine that works, and reads its outcome.

The files that Harbor leaves behind are made safe to publish.
"""

import mmap
import os
import re
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from counterfoil.config.runs import SandboxSettings
from counterfoil.core.errors import HttpError
from counterfoil.formats.harbor import TrialFailure, TrialResult, read_trial_result
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.bubblewrap import Bubblewrap
from counterfoil.runs.harbor.docker import Docker
from counterfoil.runs.harbor.host import HARBOR_VERSION, HostMounts, find_bwrap, harbor_dir, has_harbor
from counterfoil.runs.harbor.job import HarborJob, Outcome, Trial, find_agent_program, get_agent
from counterfoil.runs.harbor.plugin.control import ERROR_PREFIX, OUT_OF_DISK, OUT_OF_MEMORY
from counterfoil.runs.harbor.process import ProcessExit, supervise
from counterfoil.runs.harbor.tasks import read_task
from counterfoil.runs.scores import HOST_TOOLS

_MAX_ERROR_CHARS = 2000
MAX_REWARDS = 100
_CAUSES = {
    "RateLimitError": "A model call was refused with status 429, by a budget or a rate limit. ",
    "AuthenticationError": "A model call was refused for its key. ",
}


class Harbor:
    """The installed Harbor. No sandbox can see the `hidden` paths, even where they lie inside a mount."""

    def __init__(self, settings: SandboxSettings, env: Mapping[str, str], hidden: Sequence[Path] = ()) -> None:
        self._settings, self._env = settings, env
        self._hidden = [path.resolve() for path in hidden]
        self._directory = harbor_dir(env)

    def check_installed(self) -> None:
        if not has_harbor(self._directory):
            message = f"Runs need Harbor {HARBOR_VERSION}, which is not installed. Run `counterfoil runs setup`."
            raise HttpError(503, "harbor_not_installed", message)

    @cached_property
    def engine(self) -> Docker | Bubblewrap:
        """The first sandbox engine that works. If none does, this raises RunError and looks again next time."""
        if not has_harbor(self._directory):
            raise RunError("HarborNotInstalledError", "Harbor is not installed. Run `counterfoil runs setup`.")
        problems = []
        if self._settings.engine != "bubblewrap":
            docker = Docker(self._env, self._directory, self._hidden)
            if not (problem := docker.problem()):
                return docker
            problems.append(f"Docker: {problem}.")
        if self._settings.engine != "docker":
            problem = "it is not installed"
            if program := find_bwrap(self._settings.bwrap, self._env):
                bubblewrap = Bubblewrap(program, self._directory, self._hidden)
                if not (problem := bubblewrap.problem()):
                    return bubblewrap
            problems.append(f"bubblewrap: {problem.rstrip('.')}.")
        raise RunError(
            "NoSandboxError",
            f"There is no sandbox, and nothing runs without one. {' '.join(problems)} "
            "Start Docker, or install bubblewrap 0.8 or newer (`apt install bubblewrap`, `dnf install bubblewrap`).",
        )

    def check_task(self, task: Path, accept_host_tools: bool) -> None:
        requirements = read_task(task)
        self.engine.check(requirements, accept_host_tools)

    def run(self, trial: Trial, stop: threading.Event) -> Outcome:
        """Run a trial and wait for it. Setting `stop` ends the trial early, and keeps the files written so far."""
        trial.directory.mkdir(parents=True, exist_ok=True)
        sandbox = "none"
        try:
            engine = self.engine
            sandbox = engine.name
            job = self._job(trial)
            engine.check(job.requirements, trial.accept_host_tools)
            if job.requirements.image and isinstance(engine, Bubblewrap):
                sandbox = HOST_TOOLS
            with engine.launch(job) as launch:
                process = supervise(launch, trial.gateway_url, stop, self._settings.trial_seconds)
        except RunError as error:
            return Outcome(None, {}, error.error_type, str(error), {}, sandbox)
        except OSError as error:
            return Outcome(None, {}, "HarborError", f"Harbor could not be started: {error}", {}, sandbox)
        finally:
            if trial.key:
                mask_keys(trial.directory, re.compile(re.escape(trial.key.encode())))
        return read_outcome(job, process, sandbox)

    def _job(self, trial: Trial) -> HarborJob:
        agent, mounts = get_agent(trial.harbor_agent, self._settings), HostMounts([*self._settings.folders])
        # The host's tmux would not find its libraries in an image.
        if agent.command and not (agent.calls_from_harbor and isinstance(self.engine, Docker)):
            program = find_agent_program(trial.harbor_agent, agent.command, self._settings, self._env)
            mounts.add_command(agent.command, program, self._env)
        return HarborJob(trial, agent, read_task(trial.task), mounts, self._settings)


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
    rewards = {name[:200]: value for name, value in islice(result.rewards.items(), MAX_REWARDS)}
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
