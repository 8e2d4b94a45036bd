"""The Harbor environment for bubblewrap."""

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
from .control import proxy_variables
from .dockerfile import ParsedDockerfile, read_dockerfile

_TOOL_ENV = {"PATH": "/usr/bin:/bin"}


class Bubblewrap(SandboxMixin):
    """A Harbor environment in a bubblewrap sandbox. Files go in and out through `tar`, which runs inside."""

    def __init__(self, *args: Any, path: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._commands_dir = path.partition(":")[0]
        self._dockerfile = ParsedDockerfile({"PATH": path, "HOME": "/root", "LANG": "C.UTF-8", "SHELL": "/bin/bash"})
        self._workdir = DEFAULT_WORKDIR
        self._sandbox: Sandbox | None = None

    @staticmethod
    def type() -> str:
        return "bubblewrap"

    async def start(self, force_build: bool) -> None:
        dockerfile, parsed = self.environment_dir / "Dockerfile", self._dockerfile
        if dockerfile.is_file():
            read_dockerfile(dockerfile, parsed)
        if self._commands_dir not in parsed.env["PATH"].split(":"):
            parsed.env["PATH"] += f":{self._commands_dir}"
        self._workdir = self.task_env_config.workdir or parsed.workdir or DEFAULT_WORKDIR
        self._sandbox = Sandbox(self._max_output)
        await self._sandbox.started()
        await self._run_tool(["mkdir", "-p", "--", self._workdir, "/logs/agent", "/logs/verifier", "/logs/artifacts"])
        for line in parsed.skipped:
            self.logger.warning("Without an image, this line of the Dockerfile has no effect: %s", line)
        for source, target in parsed.copies:
            if source.is_dir():
                await self.upload_dir(source, target)
            else:
                into_directory = target.endswith("/") or await self.is_dir(target)
                await self.upload_file(source, f"{target}/{source.name}" if into_directory else target)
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
        """Run a shell command. `user` is ignored, because a sandbox has only one."""
        self._publish_network_policy()
        env = proxy_variables("127.0.0.1", "sandbox") | self._dockerfile.env | (self._merge_env(env) or {})
        async with asyncio.timeout(timeout_sec or None):
            status, stdout, stderr = await self._running().run(["/bin/bash", "-c", command], cwd or self._workdir, env)
        return ExecResult(stdout=stdout, stderr=stderr, return_code=status)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target = PurePosixPath(self._workdir, target_path)
        await self._send({target.name: Path(source_path).resolve()}, str(target.parent))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        entries = {entry.name: entry for entry in Path(source_dir).iterdir()}
        await self._send(entries, str(PurePosixPath(self._workdir, target_dir)))

    async def _send(self, entries: Mapping[str, Path], directory: str) -> None:
        def pack() -> None:
            # If tar stops reading, its own error message is the more useful one.
            with (
                contextlib.suppress(BrokenPipeError),
                os.fdopen(write_fd, "wb") as pipe,
                tarfile.open(fileobj=pipe, mode="w|") as archive,
            ):
                for name, path in entries.items():
                    archive.add(path, name)

        read_fd, write_fd = os.pipe()
        unpack = ["sh", "-c", 'mkdir -p "$0" && cd "$0" && exec tar -x --no-same-owner -f -', directory]
        await asyncio.gather(self._run_tool(unpack, stdin=read_fd), asyncio.to_thread(pack))

    async def _tar(self, arguments: Sequence[str], stdout: int, service: str | None) -> str:
        if self._sandbox is None:
            os.close(stdout)
        argv = ["tar", "--hard-dereference", "-C", self._workdir, *arguments]
        return (await self._running().run(argv, "/", _TOOL_ENV, stdout=stdout))[2]

    async def _run_tool(self, argv: Sequence[str], stdin: int | None = None) -> None:
        status, _, stderr = await self._running().run(argv, "/", _TOOL_ENV, stdin)
        if status:
            raise SandboxError(f"Files could not be put into the sandbox: {stderr[:2000].strip()}")

    def _running(self) -> Sandbox:
        if self._sandbox is None:
            raise SandboxError("The sandbox is not running.")
        return self._sandbox
