"""The Harbor environment for Docker."""

import asyncio
import json
import os
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from harbor.environments.base import ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.environments.docker.docker import DockerEnvironment, _sanitize_docker_compose_project_name

from .common import DEFAULT_WORKDIR, SandboxMixin
from .control import OUT_OF_MEMORY, proxy_variables

_OUTPUT_TAIL_CHARS = 1500


class SandboxBuildFailedError(RuntimeError):
    """A task's image could not be built. Harbor knows this name, and gives such a trial no score."""


class SandboxStartError(RuntimeError):
    """A task's containers could not be started."""


class Docker(SandboxMixin, DockerEnvironment):
    """Harbor's Docker environment with resource limits and a closed network. Counterfoil has checked the task."""

    def __init__(self, *args: Any, plan: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._plan = json.loads(Path(plan).read_text())
        self._scratch = Path(tempfile.mkdtemp())
        self._project = _sanitize_docker_compose_project_name(self.session_id)
        self._oom_events: asyncio.subprocess.Process | None = None
        self._has_image = bool(self.task_env_config.docker_image) or self._dockerfile_path.exists()
        if not self.environment_dir.is_dir():
            self.environment_dir: Path = self._scratch
        (self._scratch / "compose.json").write_text(json.dumps(self._compose_override()))

    def _compose_override(self) -> dict[str, object]:
        plan, task_compose = self._plan, self._environment_docker_compose_path
        declared = yaml.safe_load(task_compose.read_text())["services"] if task_compose.exists() else {}
        services = {name: dict(plan["every"]) for name in [*declared, "main"]}
        services["main"] |= plan["main"]
        hostnames = [str(service["hostname"]) for service in declared.values() if "hostname" in service]
        proxy = proxy_variables(plan["relay"], *services, *hostnames) if plan["is_closed"] else {}
        build: dict[str, object] = {"network": "none" if plan["is_closed"] else "default"}
        if plan["builds_use_proxy"]:
            build = {"network": f"{self._project}_default", "args": proxy_variables(plan["relay"])}
        for name, service in services.items():
            service["environment"] = proxy
            if "build" in declared.get(name, {}) or (name == "main" and not self.task_env_config.docker_image):
                service["build"] = build
        if not self._has_image and "build" not in declared.get("main", {}):
            (self._scratch / "image").mkdir()
            (self._scratch / "image/Dockerfile").write_text(plan["default_dockerfile"])
            services["main"]["build"] = {"context": str(self._scratch / "image")}
        return {"services": services | {plan["relay"]: plan["relay_service"]}, "networks": {"default": plan["network"]}}

    @classmethod
    def parse_options(cls, kwargs: object = None) -> Any:
        return super().parse_options({"auto_mounting": False})  # the container can write to no host directory

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return super().capabilities.model_copy(update={"docker_compose": True})

    @property
    def _docker_compose_paths(self) -> list[Path]:
        return [*super()._docker_compose_paths, self._scratch / "compose.json"]

    @staticmethod
    def _requires_egress_control(**policies: object) -> bool:
        return False

    def _compose_env_vars(self, include_os_env: bool = True) -> dict[str, str]:
        """Leave out the task's variables and its .env, whose PATH or DOCKER_HOST would steer the host's client."""
        no_env_file = {"COMPOSE_DISABLE_ENV_FILE": "1", "COMPOSE_ENV_FILES": os.devnull}
        # BuildKit cannot join a network of containers, so it could not reach the proxy.
        builder = {"DOCKER_BUILDKIT": "0"} if self._plan["builds_use_proxy"] else {}
        return {**os.environ, **self._compose_infra_env_vars(), **no_env_file, **builder}

    def _merge_env(self, env: dict[str, str] | None) -> dict[str, str] | None:
        """Replace the gateway's URL on the host, which a custom agent is given, with its URL in a container."""
        outside, inside = self._plan["gateway_urls"]
        merged = super()._merge_env(env) or {}
        return {name: value.replace(outside, inside) for name, value in merged.items()} or None

    async def _run_docker_compose_command(self, command: list[str], *args: Any, **kwargs: Any) -> ExecResult:
        """Run Compose under the right network policy, and name the cause if a build or a start fails."""
        self._publish_network_policy(is_building=command[0] == "build")
        if command[0] == "build":
            if self._plan["builds_use_proxy"]:
                await self._run_docker_compose_command(["up", "--detach", "--wait", self._plan["relay"]])
                self._publish_network_policy(is_building=True)
            result = await super()._run_docker_compose_command(command, check=False)
            if result.return_code:
                await _remove_build_container(result)
                raise SandboxBuildFailedError(f"The task's image could not be built: {_tail(result)}")
        elif command[0] == "up":
            # Compose would build again, at a time when the proxy's network does not exist.
            result = await super()._run_docker_compose_command(["up", "--no-build", *command[1:]], check=False)
            if result.return_code:
                raise SandboxStartError(f"The task's containers could not be started: {_tail(result)}")
        else:
            result = await super()._run_docker_compose_command(command, *args, **kwargs)
        return result

    async def start(self, force_build: bool) -> None:
        # The kernel may kill only one process, and then this event is the only trace.
        filters = ["--filter=event=oom", f"--filter=label=com.docker.compose.project={self._project}"]
        self._oom_events = await asyncio.create_subprocess_exec(
            *("docker", "events", f"--since={time.time():.0f}", "--format=.", *filters),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
        await super().start(force_build)
        await self.ensure_dirs(["/logs/agent", "/logs/verifier", "/logs/artifacts"])
        if not self._has_image and self.environment_dir != self._scratch and self._enable_environment_dir_upload:
            await self.upload_dir(self.environment_dir, self.task_env_config.workdir or DEFAULT_WORKDIR)

    async def stop(self, delete: bool) -> None:
        events, self._oom_events = self._oom_events, None
        try:
            await super().stop(delete)
        finally:
            if events:
                with suppress(ProcessLookupError):
                    events.kill()
                if (await events.communicate())[0]:
                    os.write(0, OUT_OF_MEMORY)

    async def _collect_buffered_output(
        self, process: asyncio.subprocess.Process, *, timeout_sec: int | None, stdin_data: bytes | None = None
    ) -> ExecResult:
        """Collect a command's output, keeping only the end if it is too long."""
        output = bytearray()
        if process.stdin:
            process.stdin.write(stdin_data or b"")
            process.stdin.close()
        try:
            async with asyncio.timeout(timeout_sec or None):
                while process.stdout and (chunk := await process.stdout.read(1 << 16)):
                    output += chunk
                    del output[: -self._max_output]
                return ExecResult(stdout=output.decode(errors="replace"), return_code=await process.wait())
        finally:
            await self._terminate_process(process)

    async def _tar(self, arguments: Sequence[str], stdout: int, service: str | None) -> str:
        command = ["docker", "compose", "--project-name", self._project]
        command += ["exec", "-T", "--user", "root", service or "main", "tar", *arguments]
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, stdout=stdout, stderr=asyncio.subprocess.DEVNULL
            )
        finally:
            os.close(stdout)
        return f"tar ended with status {status}" if (status := await process.wait()) else ""


async def _remove_build_container(result: ExecResult) -> None:
    """Remove the stopped container of the line that failed. The classic builder leaves it behind, with no label."""
    if ids := re.findall(r"^ ---> Running in ([0-9a-f]{12})$", result.stdout or "", re.MULTILINE):
        process = await asyncio.create_subprocess_exec("docker", "rm", "--volumes", ids[-1])
        await process.wait()


def _tail(result: ExecResult) -> str:
    """Return the end of Compose's output, without its colours and warnings."""
    return re.sub(r'\x1b\[[\d;]*m|\r|time=".*level=warning.*\n', "", result.stdout or "").strip()[-_OUTPUT_TAIL_CHARS:]
