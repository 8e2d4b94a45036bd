"""Where Harbor and bubblewrap are installed."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

HARBOR_VERSION = "0.26.0"
PLUGIN = Path(__file__).with_name("plugin")
UNFINISHED = "unfinished"  # a file in an installation that was interrupted, or is under way


def home_dir(env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME") or os.path.expanduser("~"))  # noqa: PTH111 - Path's own raises for a user with no name


def cache_dir(env: Mapping[str, str]) -> Path:
    return Path(env.get("XDG_CACHE_HOME") or home_dir(env) / ".cache", "counterfoil").absolute()


def harbor_dir(env: Mapping[str, str]) -> Path:
    """A virtual environment."""
    return Path(env.get("COUNTERFOIL_HARBOR") or cache_dir(env) / f"harbor-{HARBOR_VERSION}").resolve()


def has_harbor(folder: Path) -> bool:
    return (
        (folder / "bin/python").exists()
        and not (folder / UNFINISHED).exists()
        and any(folder.glob(f"lib/python*/site-packages/harbor-{HARBOR_VERSION}.dist-info"))
    )


def find_program(program: str, env: Mapping[str, str]) -> Path | None:
    found = shutil.which(program, path=env.get("PATH", os.defpath))
    return Path(found).absolute() if found else None


def find_bwrap(named: Path | None, env: Mapping[str, str]) -> Path | None:
    if named or env.get("COUNTERFOIL_BWRAP"):
        return named or Path(env["COUNTERFOIL_BWRAP"]).absolute()
    fetched = cache_dir(env) / "bubblewrap/bin/bwrap"  # only ever there if the system's own would not do
    return fetched if fetched.exists() else find_program("bwrap", env)
