"""The bubblewrap sandbox engine."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.host import PLUGIN, HostMounts
from counterfoil.runs.harbor.job import HarborJob
from counterfoil.runs.harbor.plugin.control import GATEWAY_PORT
from counterfoil.runs.harbor.process import ProcessSpec
from counterfoil.runs.harbor.tasks import TaskRequirements

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"]
_SYSTEM += ["/etc/alternatives", "/etc/ld.so.cache", "/etc/os-release", "/etc/terminfo", "/etc/ssl/certs"]
_OWN_DIR = Path("/.counterfoil")
_ISOLATION = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--hostname", "sandbox"]
_ISOLATION += ["--die-with-parent", "--new-session"]
_GATEWAY = f"http://127.0.0.1:{GATEWAY_PORT}"
_NOBODY = 65534
_SHARED_MEMORY_MB = 64


class Bubblewrap:
    """Runs Harbor in one bubblewrap jail, and each environment that Harbor asks for in another beside it."""

    name = "bubblewrap"

    def __init__(self, program: Path, harbor: Path, hidden: Sequence[Path]) -> None:
        self._program, self._python, self._hidden = program.resolve(), harbor / "bin/python", hidden

    def problem(self) -> str | None:
        """Return why no sandbox can start on this host, or None if one can."""
        try:
            command = self._sandbox(HostMounts(), 1, ["-c", "import counterfoil_plugin.init"])
            result = subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
        except (OSError, subprocess.TimeoutExpired) as error:
            return getattr(error, "strerror", "it does not respond")
        return (result.stderr.decode(errors="replace").strip() or "it fails") if result.returncode else None

    def check(self, requirements: TaskRequirements, accept_host_tools: bool) -> None:
        if requirements.image and not accept_host_tools:
            raise RunError(
                "ImageRequiredError",
                f"The task needs an image ({requirements.image}), but this host uses bubblewrap, which builds none. "
                "Set accept_host_tools to run it with the host's programs, or use a host with Docker.",
            )

    @contextmanager
    def launch(self, job: HarborJob) -> Iterator[ProcessSpec]:
        trial, settings = job.trial, job.settings
        task, directory = Path("/tasks", trial.task.resolve().name), Path("/jobs", trial.directory.name)
        home = Path("/tmp")
        path = f"{_OWN_DIR}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        options = {"path": f"{path}:{self._python.resolve().parent}", **job.plugin_limits}
        environment = {"import_path": "counterfoil_plugin.bubblewrap:Bubblewrap", "kwargs": options}
        config = job.config(task, directory, _GATEWAY, environment)

        harbor_mounts = HostMounts([*job.agent.python_path])
        harbor_mounts.add_program(self._python)
        jail: list[object] = [self._program, *_ISOLATION, "--proc", "/proc", "--dev", "/dev", "--tmpfs", home]
        jail += self._mount_options(harbor_mounts)
        jail += ["--ro-bind", PLUGIN, _OWN_DIR / "counterfoil_plugin", "--ro-bind", trial.task.resolve(), task]
        jail += ["--bind", trial.directory.resolve(), directory, "--chdir", home]
        jail += [self._python, "-m", "counterfoil_plugin.launch", json.dumps(config), "--jailed"]
        init = ["-m", "counterfoil_plugin.init", str(job.memory_mb), str(settings.processes)]
        sandbox = self._sandbox(job.mounts, settings.disk_mb, init)
        yield ProcessSpec(
            list(map(str, jail)), job.env(home, _OWN_DIR, _GATEWAY), Path("/"), stop_seconds=2, sandbox=sandbox
        )

    def _sandbox(self, mounts: HostMounts, disk_mb: int, arguments: Sequence[str]) -> list[str]:
        python = self._python.resolve()
        mounts = replace(mounts, paths=[*mounts.paths], links={**mounts.links})
        mounts.add_program(python)
        # The root file system is memory of a fixed size, so nothing is left to remove, however the trial ends.
        command: list[object] = [self._program, *_ISOLATION, "--as-pid-1", "--uid", 0, "--gid", 0]
        command += ["--size", disk_mb << 20, "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev"]
        command += ["--size", _SHARED_MEMORY_MB << 20, "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
        for directory in "/tmp", "/var/tmp", "/root", "/etc", "/run", "/home", "/opt":
            command += ["--dir", directory]
        command += [*self._mount_options(mounts), "--ro-bind", PLUGIN, _OWN_DIR / "counterfoil_plugin"]
        for name, program in mounts.commands.items():
            command += ["--symlink", program, _OWN_DIR / "bin" / name]
        command += ["--chdir", _OWN_DIR, python, "-E", "-S", *arguments]
        return list(map(str, [*self._as_nobody(mounts), *command] if os.geteuid() == 0 else command))

    def _as_nobody(self, mounts: HostMounts) -> list[object]:
        """Return a command prefix that switches from root, which has no process limit and can read every mount.

        The mounts are made before the switch, because they may be under a directory that only root can enter.
        """
        mounts = replace(mounts, paths=[*mounts.paths, PLUGIN], links={**mounts.links})
        mounts.add_program(self._program)
        stage: list[object] = [self._program, "--bind", "/proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
        stage += self._mount_options(mounts)
        return [*stage, "setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", "--inh-caps=-all"]

    def _mount_options(self, mounts: HostMounts) -> list[object]:
        mounts = replace(mounts, paths=[*map(Path, _SYSTEM), *mounts.paths]).without(self._hidden)
        options: list[object] = []
        for path in mounts.paths:
            options += ["--dir", path.parent, "--ro-bind", path, path]
        for link, real in mounts.links.items():
            options += ["--symlink", real, link]
        for path in mounts.exposed(self._hidden):
            options += ["--tmpfs", path, "--remount-ro", path] if path.is_dir() else ["--ro-bind", "/dev/null", path]
        return options
