"""Locates Harbor, bubblewrap and other programs on the host."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

HARBOR_VERSION = "0.26.0"
PLUGIN = Path(__file__).with_name("plugin")
UNFINISHED = "unfinished"  # a file in an installation that was interrupted, or is under way


def home_dir(env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME") or os.path.expanduser("~"))  # noqa: PTH111 - Path's own raises for a user with no name


def cache_dir(env: Mapping[str, str]) -> Path:
    return Path(env.get("XDG_CACHE_HOME") or home_dir(env) / ".cache", "counterfoil").absolute()


def harbor_dir(env: Mapping[str, str]) -> Path:
    """Return the path of Harbor's virtual environment, which may not exist yet."""
    return Path(env.get("COUNTERFOIL_HARBOR") or cache_dir(env) / f"harbor-{HARBOR_VERSION}").resolve()


def has_harbor(directory: Path) -> bool:
    return (
        (directory / "bin/python").exists()
        and not (directory / UNFINISHED).exists()
        and any(directory.glob(f"lib/python*/site-packages/harbor-{HARBOR_VERSION}.dist-info"))
    )


def find_program(program: str, env: Mapping[str, str]) -> Path | None:
    found = shutil.which(program, path=env.get("PATH", os.defpath))
    return Path(found).absolute() if found else None


def command_output(command: Sequence[Path | str], env: Mapping[str, str], timeout: float = 30) -> str | None:
    """Run a command and return its output, or None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL, text=True, timeout=timeout).strip()
    return None


def find_bwrap(named: Path | None, env: Mapping[str, str]) -> Path | None:
    if named or env.get("COUNTERFOIL_BWRAP"):
        return named or Path(env["COUNTERFOIL_BWRAP"]).absolute()
    fetched = cache_dir(env) / "bubblewrap/bin/bwrap"  # setup fetches it only if the system's does not work
    return fetched if fetched.exists() else find_program("bwrap", env)
