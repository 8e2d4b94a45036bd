"""The Harbor environment that is a bubblewrap sandbox. Files go in and out through `tar`, which runs inside."""

import asyncio
import contextlib
import os
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from harbor.environments.base import ExecResult

from .commands import Sandbox, SandboxError
from .common import DEFAULT_WORKDIR, SandboxMixin
from .dockerfile import ParsedDockerfile, read_dockerfile

_TOOLS = {"PATH": "/usr/bin:/bin"}


class Bubblewrap(SandboxMixin):
    def __init__(self, *args: Any, path: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lent_path = path.partition(":")[0]
        self._recipe = ParsedDockerfile({"PATH": path, "HOME": "/root", "LANG": "C.UTF-8", "SHELL": "/bin/bash"})
        self._workdir = DEFAULT_WORKDIR
        self._sandbox: Sandbox | None = None

    @staticmethod
    def type() -> str:
        return "bubblewrap"

    async def start(self, force_build: bool) -> None:
        dockerfile, recipe = self.environment_dir / "Dockerfile", self._recipe
        if dockerfile.is_file():
            read_dockerfile(dockerfile, recipe)
        if self._lent_path not in recipe.env["PATH"].split(":"):
            recipe.env["PATH"] += f":{self._lent_path}"
        self._workdir = self.task_env_config.workdir or recipe.workdir or DEFAULT_WORKDIR
        self._sandbox = Sandbox(self._most_output)
        await self._sandbox.started()
        await self._tool(["mkdir", "-p", "--", self._workdir, "/logs/agent", "/logs/verifier", "/logs/artifacts"])
        for line in recipe.skipped:
            self.logger.warning("Without an image, this line of the Dockerfile has no effect: %s", line)
        for source, target in recipe.copies:
            if source.is_dir():
                await self.upload_dir(source, target)
            else:
                into_folder = target.endswith("/") or await self.is_dir(target)
                await self.upload_file(source, f"{target}/{source.name}" if into_folder else target)
        if not dockerfile.exists() and self.environment_dir.is_dir() and self._enable_environment_dir_upload:
            await self.upload_dir(self.environment_dir, self._workdir)

    async def stop(self, delete: bool) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            await sandbox.end()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """A sandbox has one user, whatever `user` says."""
        env = self._recipe.env | (self._merge_env(env) or {})
        async with asyncio.timeout(timeout_sec or None):
            status, stdout, stderr = await self._running().run(["/bin/bash", "-c", command], cwd or self._workdir, env)
        return ExecResult(stdout=stdout, stderr=stderr, return_code=status)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target = PurePosixPath(self._workdir, target_path)
        await self._send({target.name: Path(source_path).resolve()}, str(target.parent))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        entries = {entry.name: entry for entry in Path(source_dir).iterdir()}
        await self._send(entries, str(PurePosixPath(self._workdir, target_dir)))

    async def _send(self, entries: Mapping[str, Path], folder: str) -> None:
        def pack() -> None:
            # If tar stops reading, its own complaint is the better one.
            with (
                contextlib.suppress(BrokenPipeError),
                os.fdopen(inlet, "wb") as pipe,
                tarfile.open(fileobj=pipe, mode="w|") as archive,
            ):
                for name, path in entries.items():
                    archive.add(path, name)

        outlet, inlet = os.pipe()
        unpack = ["sh", "-c", 'mkdir -p "$0" && cd "$0" && exec tar -x --no-same-owner -f -', folder]
        await asyncio.gather(self._tool(unpack, stdin=outlet), asyncio.to_thread(pack))

    async def _tar(self, arguments: Sequence[str], stdout: int, service: str | None) -> str:
        if self._sandbox is None:
            os.close(stdout)
        argv = ["tar", "--hard-dereference", "-C", self._workdir, *arguments]
        return (await self._running().run(argv, "/", _TOOLS, stdout=stdout))[2]

    async def _tool(self, argv: Sequence[str], stdin: int | None = None) -> None:
        status, _, complaint = await self._running().run(argv, "/", _TOOLS, stdin)
        if status:
            raise SandboxError(f"Files could not be put into the sandbox: {complaint[:2000].strip()}")

    def _running(self) -> Sandbox:
        if self._sandbox is None:
            raise SandboxError("The sandbox is not running.")
        return self._sandbox
