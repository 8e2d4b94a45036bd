"""Creates a Harbor task from an instruction, and checks tasks that members supply."""

import codecs
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from counterfoil.runs.errors import RunError

DEFAULT_AGENT = "terminus-2"
COMPOSE_FILE = "docker-compose.yaml"

_MAX_FILE_BYTES = 1 << 20  # for files that are parsed
_MAX_STEPS = 32
_FROM_INSTRUCTION = """\
schema_version = "1.4"
artifacts = [{ source = "/app", destination = "workspace" }]

[environment]
workdir = "/app"
"""


class _Network(Struct):
    network_mode: str | None = None
    allowed_hosts: list[str] | None = None


class _Environment(_Network):
    allow_internet: bool = True  # what older tasks have in place of network_mode
    docker_image: str | None = None
    memory_mb: Annotated[int, Meta(gt=0)] | None = None
    os: str = "linux"
    gpus: int = 0


class _Agent(_Network):
    timeout_sec: Annotated[float, Meta(gt=0)] | None = None


class _Verifier(_Network):
    environment: _Environment | None = None


class _Step(Struct):
    agent: _Agent = msgspec.field(default_factory=_Agent)
    verifier: _Verifier = msgspec.field(default_factory=_Verifier)


class _TaskFile(_Step):
    environment: _Environment = msgspec.field(default_factory=_Environment)
    steps: Annotated[list[_Step], Meta(max_length=_MAX_STEPS)] = []


@dataclass(frozen=True)
class TaskRequirements:
    """What a task needs from its sandbox."""

    image: str | None  # the file or setting that asks for an image, if any
    compose_files: list[Path]
    memory_mb: int | None
    has_timeout: bool
    hosts: list[str]  # those that it lists in any of its allowed_hosts
    tests_may_use_network: bool


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text)[:48].strip("-") or "unnamed"


def task_from_instruction(instruction: str, directory: Path) -> None:
    """Write a task whose working directory is saved as the trial's artifacts/workspace."""
    (directory / "environment").mkdir(parents=True, exist_ok=True)
    (directory / "task.toml").write_text(_FROM_INSTRUCTION)
    (directory / "instruction.md").write_text(instruction, encoding="utf-8", errors="replace")


def _invalid(problem: str) -> RunError:
    return RunError("InvalidTaskError", problem)


def read_task(task: Path) -> TaskRequirements:
    """Check a task and return its requirements. Windows line endings and byte order marks are fixed in place."""
    task = task.resolve()
    for path in _files(task):
        if path.name in ("task.toml", "instruction.md", "Dockerfile", COMPOSE_FILE, "solve.sh", "test.sh"):
            _normalize(path, path.relative_to(task))
    config = _task_file(task / "task.toml")
    if not config.steps and not (task / "instruction.md").is_file():
        raise _invalid("The task has no instruction.md.")
    steps = [config, *config.steps]
    environments = [config.environment, *filter(None, (step.verifier.environment for step in steps))]
    if any(environment.gpus or environment.os.lower() != "linux" for environment in environments):
        raise RunError("UnsupportedTaskError", "The task asks for a GPU or for Windows, and a sandbox has neither.")
    contexts = [task / "environment", task / "tests", *task.glob("steps/*/tests")]
    files = [path for context in contexts for name in ("Dockerfile", COMPOSE_FILE) if (path := context / name).exists()]
    images = [str(path.relative_to(task)) for path in files]
    images += ["docker_image in task.toml" for environment in environments if environment.docker_image]
    networks: list[_Network] = [*environments, *(role for step in steps for role in (step.agent, step.verifier))]
    return TaskRequirements(
        next(iter(images), None),
        [path for path in files if path.name == COMPOSE_FILE],
        config.environment.memory_mb,
        any(step.agent.timeout_sec for step in steps),
        list(dict.fromkeys(host for network in networks for host in network.allowed_hosts or ())),
        any(_tests_may_use_network(config, step) for step in config.steps or [config]),
    )


def _tests_may_use_network(task: _TaskFile, step: _Step) -> bool:
    environment = step.verifier.environment or task.verifier.environment or task.environment
    mode = step.verifier.network_mode or task.verifier.network_mode or environment.network_mode
    return mode != "no-network" if mode else environment.allow_internet


def _files(task: Path) -> Iterator[Path]:
    for directory, directories, files in os.walk(task):
        for path in (Path(directory, name) for name in directories + files):
            name = path.relative_to(task)
            if path.is_symlink() and (
                path.readlink().is_absolute() or not Path(os.path.realpath(path)).is_relative_to(task)
            ):
                raise _invalid(f"{name} is a link that leads out of the task.")
            if path.is_file():
                yield path
            elif not (path.is_dir() or path.is_symlink()):
                raise _invalid(f"{name} is neither a file nor a directory.")


def _normalize(path: Path, name: Path) -> None:
    is_read_by_harbor = len(name.parts) <= 2 or (name.parts[0] == "steps" and len(name.parts) <= 4)
    if not is_read_by_harbor or (path.suffix == ".sh" and path.stat().st_size > _MAX_FILE_BYTES):
        return
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise _invalid(f"{name} is larger than {_MAX_FILE_BYTES >> 20} MB.")
    saved = path.read_bytes()
    clean = saved.removeprefix(codecs.BOM_UTF8)
    if saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        clean = saved.decode("utf-16", errors="replace").encode()
    if clean.partition(b"\n")[0].endswith(b"\r"):
        clean = clean.replace(b"\r\n", b"\n")
    if path.suffix in (".toml", ".md") and clean.decode(errors="ignore").encode() != clean:
        raise _invalid(f"{name} is not UTF-8. Save it as UTF-8.")
    if clean != saved:
        path.write_bytes(clean)


def _task_file(path: Path) -> _TaskFile:
    if not path.is_file():
        raise _invalid("The task has no task.toml.")
    try:
        return msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8")), _TaskFile, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise _invalid(f"task.toml is not valid: {error}") from None
    except RecursionError:
        raise _invalid("task.toml is nested too deeply.") from None
