"""The behaviour that the bubblewrap and Docker environments share."""

import asyncio
import json
import os
import tarfile
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from harbor.environments.base import BaseEnvironment
from harbor.environments.capabilities import EnvironmentCapabilities

from .commands import SandboxError
from .control import NETWORK_POLICY
from .unpack import NOTE, ExtractLimit

DEFAULT_WORKDIR = "/app"


class SandboxMixin(BaseEnvironment):
    """A Harbor environment that can reach only the gateway and the proxy, and copies files out within limits."""

    def __init__(self, *args: Any, artifacts_mb: int, output_mb: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._max_output = output_mb << 20
        # The limits are separate, so that an agent that uses up its own cannot block the verifier's reward.
        notes = self.trial_paths.trial_dir / NOTE
        self._for_agent, self._for_verifier = (ExtractLimit(artifacts_mb << 20, notes) for _ in range(2))

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        kinds = [name for name in EnvironmentCapabilities.model_fields if name.startswith("network_allowlist")]
        return EnvironmentCapabilities(disable_internet=True, dynamic_network_policy=True, **dict.fromkeys(kinds, True))

    async def _apply_network_policy(self, network_policy: object) -> None:
        """Do nothing: each command publishes its own policy, since a separate verifier shares the proxy."""

    def _publish_network_policy(self, *, is_building: bool = False) -> None:
        """Tell the proxy which hosts the task allows now. As in Harbor, a task's policy does not apply to builds."""
        policy, path = self._network_policy, self.trial_paths.trial_dir.parent / NETWORK_POLICY
        hosts = ["*"] if is_building or policy.network_mode == "public" else policy.allowed_hosts
        path.with_suffix(".new").write_text(json.dumps(hosts))
        path.with_suffix(".new").replace(path)

    def _validate_definition(self) -> None:
        """Do nothing: Counterfoil has checked the task, which need not name an image."""

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        path = PurePosixPath(source_path)
        tar_args = ["-h", "--no-recursion", "-C", str(path.parent), "--", path.name]
        await self._fetch(tar_args, source_path, Path(target_path), (), service)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._download_dir_with_exclusions_impl(source_dir, target_dir, (), service)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def _download_dir_with_exclusions_impl(
        self, source_dir: str, target_dir: Path | str, exclude: Sequence[str], service: str | None
    ) -> None:
        await self._fetch(["-C", source_dir, "."], source_dir, Path(target_dir), exclude, service)

    async def _fetch(
        self, tar_args: Sequence[str], source: str, target: Path, exclude: Sequence[str], service: str | None
    ) -> None:
        def unpack() -> None:
            with os.fdopen(read_fd, "rb") as pipe:
                limit.unpack(pipe, source, target, exclude)

        limit = self._for_verifier if target.is_relative_to(self.trial_paths.verifier_dir) else self._for_agent
        read_fd, write_fd = os.pipe()
        packing = asyncio.create_task(self._tar(["-c", "-f", "-", *tar_args], write_fd, service))
        try:
            await asyncio.to_thread(unpack)
            stderr = (await packing)[:2000].strip()
        except tarfile.TarError as error:
            raise SandboxError(f"{source} could not be copied out: {(await packing)[:2000] or error}") from None
        finally:
            packing.cancel()
        if not target.exists():
            raise FileNotFoundError(f"{source} could not be copied out: {stderr or f'see {NOTE}'}")
        if stderr:
            self.logger.warning("While copying %s out: %s", source, stderr)

    @abstractmethod
    async def _tar(self, arguments: Sequence[str], stdout: int, service: str | None) -> str:
        """Run tar in the sandbox, where links are safe to follow, and return its errors. Closes `stdout`."""
