"""The Harbor environment for Docker."""

import asyncio
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from harbor.environments.base import ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.environments.docker.docker import DockerEnvironment, _sanitize_docker_compose_project_name

from .common import DEFAULT_WORKDIR, SandboxMixin


class Docker(SandboxMixin, DockerEnvironment):
    """Harbor's Docker environment with resource limits and a closed network. Counterfoil has checked the task."""

    def __init__(self, *args: Any, plan: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._plan = json.loads(Path(plan).read_text())
        self._scratch = Path(tempfile.mkdtemp())
        self._has_image = bool(self.task_env_config.docker_image) or self._dockerfile_path.exists()
        if not self.environment_dir.is_dir():
            self.environment_dir: Path = self._scratch
        (self._scratch / "compose.json").write_text(json.dumps(self._compose_override()))

    def _compose_override(self) -> dict[str, object]:
        plan, task_compose = self._plan, self._environment_docker_compose_path
        declared = yaml.safe_load(task_compose.read_text())["services"] if task_compose.exists() else {}
        services = {name: dict(plan["every"]) for name in [*declared, "main"]}
        services["main"] |= plan["main"]
        for name, service in services.items():
            if "build" in declared.get(name, {}) or (name == "main" and not self.task_env_config.docker_image):
                service["build"] = {"network": plan["build_network"]}
        if not self._has_image and "build" not in declared.get("main", {}):
            (self._scratch / "image").mkdir()
            (self._scratch / "image/Dockerfile").write_text(plan["default_dockerfile"])
            services["main"]["build"] = {"context": str(self._scratch / "image")}
        return {"services": services | plan["ours"], "networks": {"default": plan["network"]}}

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
        return {**os.environ, **self._compose_infra_env_vars(), **no_env_file}

    async def start(self, force_build: bool) -> None:
        await super().start(force_build)
        await self.ensure_dirs(["/logs/agent", "/logs/verifier", "/logs/artifacts"])
        if not self._has_image and self.environment_dir != self._scratch and self._enable_environment_dir_upload:
            await self.upload_dir(self.environment_dir, self.task_env_config.workdir or DEFAULT_WORKDIR)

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
        command = ["docker", "compose", "--project-name", _sanitize_docker_compose_project_name(self.session_id)]
        command += ["exec", "-T", "--user", "root", service or "main", "tar", *arguments]
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, stdout=stdout, stderr=asyncio.subprocess.DEVNULL
            )
        finally:
            os.close(stdout)
        return f"tar ended with status {status}" if (status := await process.wait()) else ""
