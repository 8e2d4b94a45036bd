"""Finds programs on the host, and the files that each needs, so that a sandbox mounts those and no more."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

HARBOR_VERSION = "0.26.0"
PLUGIN = Path(__file__).with_name("plugin")
UNFINISHED = "unfinished"  # a file in an installation that was interrupted, or is under way

# Any of these marks the parent of `bin` as an installation. Without one it could be a home directory.
_MARKERS = ("pyvenv.cfg", "conda-meta", "codex-package.json", "lib/python3*/os.py")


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


@dataclass
class HostMounts:
    """The host paths, links and commands that a sandbox can see."""

    paths: list[Path] = field(default_factory=list)  # mounted read-only, at the same path as on the host
    links: dict[Path, Path] = field(default_factory=dict)
    commands: dict[str, Path] = field(default_factory=dict)  # on the sandbox's PATH

    def add_command(self, name: str, program: Path, env: Mapping[str, str]) -> None:
        self.commands[name] = real = program.resolve()
        self.add_program(real)
        with real.open("rb") as file:
            first_line = os.fsdecode(file.readline(512))
        match first_line[2:].split() if first_line.startswith("#!") else []:
            case ["/usr/bin/env", *_, interpreter] if interpreter not in self.commands:
                if found := find_program(interpreter, env):
                    self.add_command(interpreter, found, env)
            case [interpreter, *_] if Path(interpreter).exists():
                self.add_program(Path(interpreter))

    def add_program(self, program: Path) -> None:
        real = program.resolve()
        self.paths += [_find_installation(real) or real, *filter(None, [_find_installation(program)])]
        if (program.parent.parent / "pyvenv.cfg").exists():
            python = program.with_name("python")
            self.paths += filter(None, [_find_installation(python.resolve())])
            self._add_links(python)
        self._add_links(program)

    def _add_links(self, path: Path) -> None:
        """Record each link in a chain. A virtual environment's Python may link to a link in another one."""
        real = path.resolve(strict=True)
        while path != real:
            self.links[path] = real
            path = Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else real

    def without(self, hidden: Sequence[Path]) -> "HostMounts":
        """Return a copy without the hidden paths, and without paths that another mount already contains."""
        paths = sorted({path for path in self.paths if path.exists() and not _is_within(path.resolve(), hidden)})
        paths = [path for path in paths if not _is_within(path.parent, paths)]
        links = {link: real for link, real in self.links.items() if not _is_within(link, paths)}
        return HostMounts(paths, links, self.commands)

    def exposed(self, hidden: Sequence[Path]) -> Iterator[Path]:
        """Yield the hidden paths that lie inside a mount, which the sandbox must cover."""
        for path in self.paths:
            for secret in hidden:
                if secret.exists() and secret.is_relative_to(path.resolve()) and not _is_within(secret.parent, hidden):
                    yield path / secret.relative_to(path.resolve())


def _find_installation(program: Path) -> Path | None:
    if packages := [directory for directory in program.parents if directory.name == "node_modules"]:
        return packages[-1]
    prefix = program.parent.parent
    is_marked = program.parent.name == "bin" and any(any(prefix.glob(marker)) for marker in _MARKERS)
    return prefix if is_marked and prefix not in (Path("/"), home_dir(os.environ)) else None


def _is_within(path: Path, directories: Iterable[Path]) -> bool:
    return any(path.is_relative_to(directory) for directory in directories)
