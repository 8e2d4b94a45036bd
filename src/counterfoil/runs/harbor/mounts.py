"""Works out which host files a program needs, so that a sandbox mounts those and no more."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from counterfoil.runs.harbor.paths import find_program, home_dir

# Any of these marks the parent of `bin` as an installation. Without one it could be a home directory.
_MARKERS = ("pyvenv.cfg", "conda-meta", "codex-package.json", "lib/python3*/os.py")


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
