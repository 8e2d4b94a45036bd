"""The Docker engine: Harbor's own, on a network whose only way out is a container that relays to the gateway.

A Compose file can mount the host's files or take its privileges, so a task's may say only what is listed here.
"""

import json
import shlex
import shutil
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.job import HarborJob
from counterfoil.runs.harbor.paths import PLUGIN, find_program, home_dir
from counterfoil.runs.harbor.plugin.control import GATEWAY_PORT
from counterfoil.runs.harbor.process import ProcessSpec
from counterfoil.runs.harbor.tasks import TaskRequirements

GATEWAY_SERVICE = "counterfoil-gateway"
IMAGE = "python:3.13-slim-bookworm"
_GATEWAY = f"http://{GATEWAY_SERVICE}:{GATEWAY_PORT}"
_CLIENT_VARIABLES = ("PATH", "DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")
_LABEL = "counterfoil.trial"


class Docker:
    name = "docker"

    def __init__(self, env: Mapping[str, str], harbor: Path, hidden: Sequence[Path]) -> None:
        self._program, self._python, self._hidden = find_program("docker", env), harbor / "bin/python", hidden
        self._env = {"DOCKER_CONFIG": str(home_dir(env) / ".docker")}
        self._env |= {name: env[name] for name in _CLIENT_VARIABLES if name in env}

    def problem(self) -> str | None:
        if not self._program:
            return "it is not installed"
        if self._ask("compose", "version") is None:
            return "it has no Compose plug-in"
        return "no engine answers" if self._ask("version") is None else None

    def check(self, needs: TaskRequirements, accept_host_tools: bool) -> None:
        for path in needs.compose_files:
            read_services(path)

    @contextmanager
    def launch(self, job: HarborJob) -> Iterator[ProcessSpec]:
        trial, label = job.trial, uuid.uuid4().hex
        with tempfile.TemporaryDirectory(prefix="counterfoil-") as name, socket.socket(socket.AF_UNIX) as listener:
            scratch = Path(name)
            home, shared = scratch / "home", scratch / "shared"
            home.mkdir()
            shutil.copytree(PLUGIN, shared / "counterfoil_plugin")
            listener.bind(str(shared / "gateway.sock"))
            listener.listen()
            (scratch / "plan.json").write_text(json.dumps(self._plan(job, scratch, label)))
            environment = {
                "import_path": "counterfoil_plugin.docker:Docker",
                "override_memory_mb": job.memory_mb,
                "kwargs": {"plan": str(scratch / "plan.json"), **job.plugin_limits},
            }
            gateway = trial.gateway_url if job.agent.calls_from_harbor else _GATEWAY
            config = job.config(trial.task.resolve(), trial.folder.resolve(), gateway, environment)
            command = [str(self._python), "-m", "counterfoil_plugin.launch", json.dumps(config)]
            try:
                yield ProcessSpec(command, job.env(home, shared, _GATEWAY) | self._env, home, 10, listener=listener)
            finally:
                # Harbor removes its containers and their network, unless it had to be killed.
                for kind, every, force in ("container", ["--all"], ["--force", "--volumes"]), ("network", [], []):
                    if left := self._ask(kind, "ls", "--quiet", *every, f"--filter=label={_LABEL}={label}"):
                        self._ask(kind, "rm", *force, *left.split())

    def _plan(self, job: HarborJob, scratch: Path, label: str) -> dict[str, object]:
        """The parts from which the plug-in makes a Compose file that has the last word."""
        settings, labels = job.settings, {_LABEL: label}
        every = {
            "labels": labels,
            "init": True,
            "stop_grace_period": "0s",
            "pids_limit": settings.processes,
            "mem_limit": f"{job.memory_mb}M",
            "security_opt": ["no-new-privileges:true"],
            "cap_drop": ["NET_RAW", "MKNOD"],
            "ulimits": {"fsize": settings.disk_mb << 20, "core": 0},
            "logging": {"driver": "none"},
        }
        gateway = every | {
            "image": IMAGE,
            "working_dir": "/shared",
            "command": ["python", "-m", "counterfoil_plugin.relay", "gateway.sock"],
            "volumes": [_bind(scratch / "shared", Path("/shared"))],
        }
        # Without an address on the bridge, the host's own services are out of reach too.
        closed = {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
        return {
            "every": every,
            "main": {"volumes": list(self._volumes(job, scratch)), "depends_on": [GATEWAY_SERVICE]},
            "ours": {GATEWAY_SERVICE: gateway},
            "network": {"labels": labels, **({} if settings.docker_network else closed)},
            "build_network": "default" if settings.docker_network else "none",
            "default_dockerfile": f"FROM {IMAGE}\nRUN apt-get update && apt-get install -y tmux\nWORKDIR /app\n",
        }

    def _volumes(self, job: HarborJob, scratch: Path) -> Iterator[dict[str, object]]:
        # An image has a system of its own, which the host's must not cover.
        paths = [path for path in job.loan.paths if path not in (Path("/usr"), Path("/usr/local"))]
        loan = replace(job.loan, paths=[path for path in paths if path.resolve().parent != Path("/usr/bin")])
        loan = loan.without(self._hidden)
        yield from (_bind(path, path) for path in loan.paths)
        yield from (_bind(real, link) for link, real in loan.links.items() if link.parts[1] not in ("usr", "bin"))
        (scratch / "empty").mkdir()
        for path in loan.showing(self._hidden):
            yield _bind(scratch / "empty" if path.is_dir() else Path("/dev/null"), path)
        for name, program in loan.commands.items():
            command = program
            if program.parent != Path("/usr/bin"):
                command = scratch / f"command-{name}"
                command.write_text(f'#!/bin/sh\nexec {shlex.quote(str(program))} "$@"\n')
                command.chmod(0o755)
            yield _bind(command, Path("/usr/local/sbin", name))

    def _ask(self, *arguments: str) -> str | None:
        """None if Docker fails."""
        with suppress(OSError, subprocess.SubprocessError):
            command = [str(self._program), *arguments]
            return subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=10, check=True).stdout
        return None


def _bind(source: Path, target: Path) -> dict[str, object]:
    source_text, target_text = (str(path).replace("$", "$$") for path in (source, target))
    return {"type": "bind", "source": source_text, "target": target_text, "read_only": True}


_MOST_SERVICES = 8
_TOP = ("services", "version")
_SERVICE = ["image", "build", "command", "entrypoint", "environment", "depends_on", "healthcheck", "expose"]
_SERVICE += ["working_dir", "user", "hostname", "init", "tty", "stdin_open"]
_OWN_IMAGE = "${MAIN_IMAGE_NAME}"
_BUILD = ("context", "dockerfile", "args", "target")


def read_services(path: Path) -> dict[str, dict[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8")
        # Compose reads tags and merges in ways of its own, and what is checked here must be what it sees.
        if any(getattr(event, "anchor", None) or getattr(event, "tag", None) for event in yaml.parse(text)):
            raise _refused("an anchor or a tag")
        document = _table(yaml.safe_load(text), _TOP, "the top level")
    except (yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        raise RunError("InvalidTaskError", f"{path.name} is not valid: {str(error)[:500]}") from None
    services = document.get("services")
    if not isinstance(services, dict) or len(services) > _MOST_SERVICES or GATEWAY_SERVICE in services:
        raise _refused(f"anything but a table of up to {_MOST_SERVICES} services, none named {GATEWAY_SERVICE}")
    for name, service in services.items():
        if not isinstance(name, str):
            raise _refused(f"a service whose name reads as {name}. Put it in quotes")
        if "build" in _table(service, _SERVICE, f"the service {name}"):
            _check_build(service, name, path.parent.resolve())
        # What is built would take that name, and stand in for the real image in other members' trials.
        if (name == "main" or "build" in service) and service.get("image", _OWN_IMAGE) != _OWN_IMAGE:
            raise _refused(f"an image name for {name}, which is built. For main, set docker_image in task.toml")
    return services


def _check_build(service: dict[str, Any], name: str, folder: Path) -> None:
    build = service["build"]
    build = _table({"context": build} if isinstance(build, str) else build, _BUILD, f"the build of {name}")
    context = str(build.get("context", ".")).replace("${CONTEXT_DIR}", ".")
    for place in context, f"{context}/{build.get('dockerfile', 'Dockerfile')}":
        is_plain = not set(place) & set("$:~@\0") and "//" not in place and not place.startswith("github.com/")
        if not (is_plain and (folder / place).resolve().is_relative_to(folder)):
            raise _refused(f"a build of {name} from outside its own folder")


def _table(value: object, allowed: Collection[str], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _refused(f"anything but a table for {where}")
    for key in value:
        if key not in allowed:
            raise _refused(f"`{key}` in {where}. It may have {', '.join(allowed)}")
    return value


def _refused(what: str) -> RunError:
    return RunError("UnsupportedTaskError", f"A task's docker-compose.yaml may not have {what}.")
