"""The bubblewrap engine. Harbor runs in one jail, and each environment that it asks for is another beside it."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.job import HarborJob
from counterfoil.runs.harbor.mounts import HostMounts
from counterfoil.runs.harbor.paths import PLUGIN
from counterfoil.runs.harbor.plugin.control import GATEWAY_PORT
from counterfoil.runs.harbor.process import ProcessSpec
from counterfoil.runs.harbor.tasks import TaskRequirements

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"]
_SYSTEM += ["/etc/alternatives", "/etc/ld.so.cache", "/etc/os-release", "/etc/terminfo", "/etc/ssl/certs"]
_OURS = Path("/.counterfoil")
_APART = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--hostname", "sandbox"]
_APART += ["--die-with-parent", "--new-session"]
_GATEWAY = f"http://127.0.0.1:{GATEWAY_PORT}"
_NOBODY = 65534
_SHARED_MEMORY_MB = 64


class Bubblewrap:
    name = "bubblewrap"

    def __init__(self, program: Path, harbor: Path, hidden: Sequence[Path]) -> None:
        self._program, self._python, self._hidden = program.resolve(), harbor / "bin/python", hidden

    def problem(self) -> str | None:
        """Why no sandbox starts here."""
        try:
            command = self._sandbox(HostMounts(), 1, ["-c", "import counterfoil_plugin.init"])
            tried = subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
        except (OSError, subprocess.TimeoutExpired) as error:
            return getattr(error, "strerror", "it does not answer")
        return (tried.stderr.decode(errors="replace").strip() or "it fails") if tried.returncode else None

    def check(self, needs: TaskRequirements, accept_host_tools: bool) -> None:
        if needs.image and not accept_host_tools:
            raise RunError(
                "ImageRequiredError",
                f"The task needs an image ({needs.image}), and the sandbox here is bubblewrap, which builds none. "
                "Set accept_host_tools to run it with the host's programs, or use a host with Docker.",
            )

    @contextmanager
    def launch(self, job: HarborJob) -> Iterator[ProcessSpec]:
        trial, settings = job.trial, job.settings
        task, folder, home = Path("/tasks", trial.task.resolve().name), Path("/jobs", trial.folder.name), Path("/tmp")
        path = f"{_OURS}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        options = {"path": f"{path}:{self._python.resolve().parent}", **job.plugin_limits}
        environment = {"import_path": "counterfoil_plugin.bubblewrap:Bubblewrap", "kwargs": options}
        config = job.config(task, folder, _GATEWAY, environment)

        harbors = HostMounts()
        harbors.add_program(self._python)
        jail = [self._program, *_APART, "--proc", "/proc", "--dev", "/dev", "--tmpfs", home, *self._mounts(harbors)]
        jail += ["--ro-bind", PLUGIN, _OURS / "counterfoil_plugin", "--ro-bind", trial.task.resolve(), task]
        jail += ["--bind", trial.folder.resolve(), folder, "--chdir", home]
        jail += [self._python, "-m", "counterfoil_plugin.launch", json.dumps(config), "--jailed"]
        init = ["-m", "counterfoil_plugin.init", str(job.memory_mb), str(settings.processes)]
        yield ProcessSpec(
            list(map(str, jail)),
            job.env(home, _OURS, _GATEWAY),
            Path("/"),
            stop_seconds=2,
            sandbox=self._sandbox(job.loan, settings.disk_mb, init),
        )

    def _sandbox(self, loan: HostMounts, disk_mb: int, arguments: Sequence[str]) -> list[str]:
        python = self._python.resolve()
        loan = replace(loan, paths=[*loan.paths], links={**loan.links})
        loan.add_program(python)
        # The root file system is memory of a fixed size, so nothing is left to remove, however the trial ends.
        command: list[object] = [self._program, *_APART, "--as-pid-1", "--uid", 0, "--gid", 0]
        command += ["--size", disk_mb << 20, "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev"]
        command += ["--size", _SHARED_MEMORY_MB << 20, "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
        for folder in "/tmp", "/var/tmp", "/root", "/etc", "/run", "/home", "/opt":
            command += ["--dir", folder]
        command += [*self._mounts(loan), "--ro-bind", PLUGIN, _OURS / "counterfoil_plugin"]
        for name, program in loan.commands.items():
            command += ["--symlink", program, _OURS / "bin" / name]
        command += ["--chdir", _OURS, python, "-E", "-S", *arguments]
        return list(map(str, [*self._as_nobody(loan), *command] if os.geteuid() == 0 else command))

    def _as_nobody(self, loan: HostMounts) -> list[object]:
        """Root's processes know no limit on their number and can read all that is lent, so root hands over.

        It first lays out what is lent, since that may be below a folder which only root can enter.
        """
        loan = replace(loan, paths=[*loan.paths, PLUGIN], links={**loan.links})
        loan.add_program(self._program)
        stage = [self._program, "--bind", "/proc", "/proc", "--dev", "/dev", "--dir", "/tmp", *self._mounts(loan)]
        return [*stage, "setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", "--inh-caps=-all"]

    def _mounts(self, loan: HostMounts) -> list[object]:
        loan = replace(loan, paths=[*map(Path, _SYSTEM), *loan.paths]).without(self._hidden)
        mounts: list[object] = []
        for path in loan.paths:
            mounts += ["--dir", path.parent, "--ro-bind", path, path]
        for link, real in loan.links.items():
            mounts += ["--symlink", real, link]
        for path in loan.showing(self._hidden):
            mounts += ["--tmpfs", path, "--remount-ro", path] if path.is_dir() else ["--ro-bind", "/dev/null", path]
        return mounts
