"""Runs a trial as one `harbor run`, in the first sandbox engine that works, and reads its outcome.

The files that Harbor leaves behind are made safe to publish.
"""

import mmap
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

from counterfoil.config.runs import JobSettings, SandboxSettings
from counterfoil.core.errors import HttpError
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.bubblewrap import Bubblewrap
from counterfoil.runs.harbor.datasets import download_dataset
from counterfoil.runs.harbor.docker import Docker
from counterfoil.runs.harbor.host import HARBOR_VERSION, HostMounts, find_bwrap, harbor_dir, has_harbor
from counterfoil.runs.harbor.job import HarborJob, Outcome, Trial, check_kwargs, find_agent_program, get_agent
from counterfoil.runs.harbor.network import Proxy, check_task_hosts
from counterfoil.runs.harbor.outcome import read_outcome
from counterfoil.runs.harbor.process import supervise
from counterfoil.runs.harbor.tasks import TaskRequirements, read_task
from counterfoil.runs.scores import HOST_TOOLS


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
        self._check(read_task(task), accept_host_tools)

    def check_kwargs(self, agent: str, kwargs: Iterable[str]) -> None:
        check_kwargs(agent, kwargs, self._settings)

    def download(
        self, dataset: str, patterns: Sequence[str], directory: Path, settings: JobSettings, check: Callable[[], None]
    ) -> dict[str, Path]:
        return download_dataset(dataset, patterns, directory, settings, self._env, check)

    def run(self, trial: Trial, stop: threading.Event) -> Outcome:
        """Run a trial and wait for it. Setting `stop` ends the trial early, and keeps the files written so far."""
        trial.directory.mkdir(parents=True, exist_ok=True)
        sandbox, proxy = "none", Proxy(self._settings.allow_hosts, trial.directory)
        try:
            engine = self.engine
            sandbox = engine.name
            job = self._job(trial)
            self._check(job.requirements, trial.accept_host_tools)
            if job.requirements.image and isinstance(engine, Bubblewrap):
                sandbox = HOST_TOOLS
            with closing(proxy), engine.launch(job) as launch:
                process = supervise(launch, trial.gateway_url, proxy.connect, stop, self._settings.trial_seconds)
        except RunError as error:
            return Outcome(None, {}, error.error_type, str(error), {}, sandbox)
        except OSError as error:
            return Outcome(None, {}, "HarborError", f"Harbor could not be started: {error}", {}, sandbox)
        finally:
            if trial.key:
                mask_keys(trial.directory, re.compile(re.escape(trial.key.encode())))
        return read_outcome(job, process, proxy.attempts, sandbox)

    def _check(self, requirements: TaskRequirements, accept_host_tools: bool) -> None:
        self.engine.check(requirements, accept_host_tools)
        if not (self._settings.docker_network and isinstance(self.engine, Docker)):
            check_task_hosts(requirements.hosts, self._settings.allow_hosts)

    def _job(self, trial: Trial) -> HarborJob:
        self.check_kwargs(trial.harbor_agent, trial.kwargs)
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
