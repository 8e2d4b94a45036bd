"""The Docker sandbox engine, and its checks of a task's Compose file."""

import json
import shlex
import shutil
import socket
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.host import PLUGIN, command_output, find_program, home_dir
from counterfoil.runs.harbor.job import HarborJob
from counterfoil.runs.harbor.plugin.control import GATEWAY_PORT, LISTENER, PROXY_LISTENER, PROXY_PORT
from counterfoil.runs.harbor.process import ProcessSpec
from counterfoil.runs.harbor.tasks import TaskRequirements

GATEWAY_SERVICE = "counterfoil-gateway"
IMAGE = "python:3.13-slim-bookworm"
_GATEWAY = f"http://{GATEWAY_SERVICE}:{GATEWAY_PORT}"
_DEFAULT_DOCKERFILE = f"""\
FROM {IMAGE}
RUN command -v tmux || (apt-get update && apt-get install -y tmux)
WORKDIR /app
"""
_CLIENT_VARIABLES = ("PATH", "DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")
_LABEL = "counterfoil.trial"
_MAX_SERVICES = 8
_TOP_KEYS = ("services", "version")
_SERVICE_KEYS = ["image", "build", "command", "entrypoint", "environment", "depends_on", "healthcheck", "expose"]
_SERVICE_KEYS += ["working_dir", "user", "hostname", "init", "tty", "stdin_open"]
_OWN_IMAGE = "${MAIN_IMAGE_NAME}"
_BUILD_KEYS = ("context", "dockerfile", "args", "target")


class Docker:
    """Runs Harbor's Docker environment on a network whose only way out is a relay to the gateway and the proxy."""

    name = "docker"

    def __init__(self, env: Mapping[str, str], harbor: Path, hidden: Sequence[Path]) -> None:
        self._program, self._python, self._hidden = find_program("docker", env), harbor / "bin/python", hidden
        self._env = {"DOCKER_CONFIG": str(home_dir(env) / ".docker")}
        self._env |= {name: env[name] for name in _CLIENT_VARIABLES if name in env}

    def problem(self) -> str | None:
        if not self._program:
            return "it is not installed"
        if self._docker("compose", "version") is None:
            return "it has no Compose plug-in"
        return "no engine responds" if self._docker("version") is None else None

    def check(self, requirements: TaskRequirements, accept_host_tools: bool) -> None:
        for path in requirements.compose_files:
            read_services(path)

    @contextmanager
    def launch(self, job: HarborJob) -> Iterator[ProcessSpec]:
        trial, label = job.trial, uuid.uuid4().hex
        with tempfile.TemporaryDirectory(prefix="counterfoil-") as name, ExitStack() as sockets:
            scratch = Path(name)
            home, shared = scratch / "home", scratch / "shared"
            home.mkdir()
            shutil.copytree(PLUGIN, shared / "counterfoil_plugin")
            listeners = {
                kind: sockets.enter_context(socket.create_server(f"{shared}/{port}.sock", family=socket.AF_UNIX))
                for kind, port in ((LISTENER, GATEWAY_PORT), (PROXY_LISTENER, PROXY_PORT))
            }
            (scratch / "plan.json").write_text(json.dumps(self._plan(job, scratch, label)))
            environment = {
                "import_path": "counterfoil_plugin.docker:Docker",
                "override_memory_mb": job.memory_mb,
                "kwargs": {"plan": str(scratch / "plan.json"), **job.plugin_limits},
            }
            gateway = trial.gateway_url if job.agent.calls_from_harbor else _GATEWAY
            config = job.config(trial.task.resolve(), trial.directory.resolve(), gateway, environment)
            command = [str(self._python), "-m", "counterfoil_plugin.launch", json.dumps(config)]
            # A custom agent has only the environment from which to learn the gateway's URL.
            env = job.env(home, shared, gateway if job.agent.import_path else _GATEWAY) | self._env
            try:
                yield ProcessSpec(command, env, home, 10, listeners=listeners)
            finally:
                # Harbor removes its containers and their network, unless it had to be killed.
                for kind, every, force in ("container", ["--all"], ["--force", "--volumes"]), ("network", [], []):
                    if leftovers := self._docker(kind, "ls", "--quiet", *every, f"--filter=label={_LABEL}={label}"):
                        self._docker(kind, "rm", *force, *leftovers.split())

    def _plan(self, job: HarborJob, scratch: Path, label: str) -> dict[str, object]:
        """Return the parts from which the plug-in builds a Compose file that overrides the task's."""
        settings, labels = job.settings, {_LABEL: label}
        every = {
            "labels": labels,
            "init": True,
            "stop_grace_period": "0s",
            "pids_limit": settings.processes,
            "mem_limit": f"{job.memory_mb}M",
            "memswap_limit": f"{job.memory_mb}M",
            "security_opt": ["no-new-privileges:true"],
            "cap_drop": ["NET_RAW", "MKNOD"],
            "ulimits": {"fsize": settings.disk_mb << 20, "core": 0},
            "logging": {"driver": "none"},
        }
        relay = every | {
            "image": IMAGE,
            "working_dir": "/shared",
            "command": ["python", "-m", "counterfoil_plugin.relay"],
            "volumes": [_bind(scratch / "shared", Path("/shared"))],
        }
        # Without an address on the bridge, the host's own services are out of reach too.
        closed = {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
        return {
            "every": every,
            "main": {"volumes": list(self._volumes(job, scratch)), "depends_on": [GATEWAY_SERVICE]},
            "relay": GATEWAY_SERVICE,
            "relay_service": relay,
            "gateway_urls": [job.trial.gateway_url, _GATEWAY],
            "network": {"labels": labels, **({} if settings.docker_network else closed)},
            "is_closed": not settings.docker_network,
            "builds_use_proxy": bool(settings.allow_hosts),
            "default_dockerfile": _DEFAULT_DOCKERFILE,
        }

    def _volumes(self, job: HarborJob, scratch: Path) -> Iterator[dict[str, object]]:
        # An image has a system of its own, which the host's must not cover.
        paths = [path for path in job.mounts.paths if path not in (Path("/usr"), Path("/usr/local"))]
        mounts = replace(job.mounts, paths=[path for path in paths if path.resolve().parent != Path("/usr/bin")])
        mounts = mounts.without(self._hidden)
        yield from (_bind(path, path) for path in mounts.paths)
        yield from (_bind(real, link) for link, real in mounts.links.items() if link.parts[1] not in ("usr", "bin"))
        (scratch / "empty").mkdir()
        for path in mounts.exposed(self._hidden):
            yield _bind(scratch / "empty" if path.is_dir() else Path("/dev/null"), path)
        for name, program in mounts.commands.items():
            command = program
            if program.parent != Path("/usr/bin"):
                command = scratch / f"command-{name}"
                command.write_text(f'#!/bin/sh\nexec {shlex.quote(str(program))} "$@"\n')
                command.chmod(0o755)
            yield _bind(command, Path("/usr/local/sbin", name))

    def _docker(self, *arguments: str) -> str | None:
        return command_output([str(self._program), *arguments], self._env, timeout=10)


def _bind(source: Path, target: Path) -> dict[str, object]:
    source_text, target_text = (str(path).replace("$", "$$") for path in (source, target))
    return {"type": "bind", "source": source_text, "target": target_text, "read_only": True}


def read_services(path: Path) -> dict[str, dict[str, Any]]:
    """Return a Compose file's services. Only listed keys are allowed: others could mount host files or add rights."""
    try:
        text = path.read_text(encoding="utf-8")
        # Compose reads tags and merges in ways of its own, and what is checked here must be what it sees.
        if any(getattr(event, "anchor", None) or getattr(event, "tag", None) for event in yaml.parse(text)):
            raise _refused("an anchor or a tag")
        document = _table(yaml.safe_load(text), _TOP_KEYS, "the top level")
    except (yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        raise RunError("InvalidTaskError", f"{path.name} is not valid: {str(error)[:500]}") from None
    services = document.get("services")
    if not isinstance(services, dict) or len(services) > _MAX_SERVICES or GATEWAY_SERVICE in services:
        raise _refused(f"anything but a table of up to {_MAX_SERVICES} services, none named {GATEWAY_SERVICE}")
    for name, service in services.items():
        if not isinstance(name, str):
            raise _refused(f"a service whose name reads as {name}. Put it in quotes")
        if "build" in _table(service, _SERVICE_KEYS, f"the service {name}"):
            _check_build(service, name, path.parent.resolve())
        # The built image would take that name, and replace the real image in other members' trials.
        if (name == "main" or "build" in service) and service.get("image", _OWN_IMAGE) != _OWN_IMAGE:
            raise _refused(f"an image name for {name}, which is built. For main, set docker_image in task.toml")
    return services


def _check_build(service: dict[str, Any], name: str, directory: Path) -> None:
    build = service["build"]
    build = _table({"context": build} if isinstance(build, str) else build, _BUILD_KEYS, f"the build of {name}")
    context = str(build.get("context", ".")).replace("${CONTEXT_DIR}", ".")
    for location in context, f"{context}/{build.get('dockerfile', 'Dockerfile')}":
        is_plain = not set(location) & set("$:~@\0") and "//" not in location and not location.startswith("github.com/")
        if not (is_plain and (directory / location).resolve().is_relative_to(directory)):
            raise _refused(f"a build of {name} from outside its own directory")


def _table(value: object, allowed: Collection[str], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _refused(f"anything but a table for {where}")
    for key in value:
        if key not in allowed:
            raise _refused(f"`{key}` in {where}. It may have {', '.join(allowed)}")
    return value


def _refused(what: str) -> RunError:
    return RunError("UnsupportedTaskError", f"A task's docker-compose.yaml may not have {what}.")
