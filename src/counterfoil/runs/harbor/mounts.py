"""Works out which parts of the host a program needs, so that a sandbox can be lent those and no more."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from counterfoil.runs.harbor.paths import find_program, home_dir

# Any of these marks the folder above `bin` as one installation. Without one it could be a home folder.
_MARKS = ("pyvenv.cfg", "conda-meta", "codex-package.json", "lib/python3*/os.py")


@dataclass
class HostMounts:
    paths: list[Path] = field(default_factory=list)  # shown read-only, where they are on the host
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
        self.paths += [installation_of(real) or real, *filter(None, [installation_of(program)])]
        if (program.parent.parent / "pyvenv.cfg").exists():
            python = program.with_name("python")
            self.paths += filter(None, [installation_of(python.resolve())])
            self._add_links(python)
        self._add_links(program)

    def _add_links(self, path: Path) -> None:
        """A virtual environment's Python may be a link to a link in some other one."""
        real = path.resolve(strict=True)
        while path != real:
            self.links[path] = real
            path = Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else real

    def without(self, hidden: Sequence[Path]) -> "HostMounts":
        """Also without what another of its paths holds anyway."""
        paths = sorted({path for path in self.paths if path.exists() and not within(path.resolve(), hidden)})
        paths = [path for path in paths if not within(path.parent, paths)]
        links = {link: real for link, real in self.links.items() if not within(link, paths)}
        return HostMounts(paths, links, self.commands)

    def showing(self, hidden: Sequence[Path]) -> Iterator[Path]:
        """Where hidden files and folders would show through."""
        for path in self.paths:
            for secret in hidden:
                if secret.exists() and secret.is_relative_to(path.resolve()) and not within(secret.parent, hidden):
                    yield path / secret.relative_to(path.resolve())


def installation_of(program: Path) -> Path | None:
    if packages := [folder for folder in program.parents if folder.name == "node_modules"]:
        return packages[-1]
    prefix = program.parent.parent
    is_marked = program.parent.name == "bin" and any(any(prefix.glob(mark)) for mark in _MARKS)
    return prefix if is_marked and prefix not in (Path("/"), home_dir(os.environ)) else None


def within(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
