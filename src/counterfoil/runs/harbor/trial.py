"""Runs a trial as one `harbor run`, in the first sandbox engine that works."""

import re
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from counterfoil.config.runs import SandboxSettings
from counterfoil.core.errors import HttpError
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.agents import find_agent_program, get_agent
from counterfoil.runs.harbor.bubblewrap import Bubblewrap
from counterfoil.runs.harbor.docker import Docker
from counterfoil.runs.harbor.job import HarborJob, Outcome, Trial
from counterfoil.runs.harbor.mounts import HostMounts
from counterfoil.runs.harbor.paths import HARBOR_VERSION, find_bwrap, harbor_dir, has_harbor
from counterfoil.runs.harbor.process import supervise
from counterfoil.runs.harbor.results import mask_keys, read_outcome
from counterfoil.runs.harbor.tasks import read_task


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
