"""Finds a Python that Harbor can run on. Counterfoil's own may be too old."""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from counterfoil.runs.harbor.places import on_path

_VERSIONS = ("3.13", "3.12", "3.14")  # for which every pinned package has a wheel
_PROBE = f"import sys; '%d.%d' % sys.version_info[:2] in {_VERSIONS} and print(sys._base_executable)"


def find_python(env: Mapping[str, str]) -> Path | None:
    for candidate in _candidates(env):
        if answer := output_of([candidate, "-I", "-c", _PROBE], env):
            return Path(answer).resolve()
    return None


def _candidates(env: Mapping[str, str]) -> Iterator[Path]:
    yield Path(sys.executable)
    # A pyenv shim answers only for the version that is selected, so look beside it. That needs no HOME either.
    programs = [on_path(name, env) for name in (*(f"python{version}" for version in _VERSIONS), "python3", "pyenv")]
    roots = [Path(env.get("PYENV_ROOT") or Path(env.get("HOME", "/"), ".pyenv")), Path(sys.base_prefix).parent.parent]
    for program in filter(None, programs):
        roots.append(program.resolve().parent.parent)
        if program.name != "pyenv" and program.parent.name != "shims":
            yield program
    for version in _VERSIONS:
        for root in dict.fromkeys(roots):
            yield from sorted(root.glob(f"versions/{version}*/bin/python3"), reverse=True)
    if (uv := on_path("uv", env)) and (found := output_of([uv, "python", "find", "--no-project", ">=3.12"], env)):
        yield Path(found)


def output_of(command: list[Path | str], env: Mapping[str, str]) -> str | None:
    """None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    return None
