"""A Compose file can mount the host's files or take its privileges, so a task's may say only what is listed here."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from counterfoil.runs.errors import RunError

GATEWAY_SERVICE = "counterfoil-gateway"
_MOST_SERVICES = 8
_TOP = ("services", "version")
_SERVICE = ["image", "build", "command", "entrypoint", "environment", "depends_on", "healthcheck", "expose"]
_SERVICE += ["working_dir", "user", "hostname", "init", "tty", "stdin_open"]
_OWN_IMAGE = "${MAIN_IMAGE_NAME}"
_BUILD = ("context", "dockerfile", "args", "target")


def services_of(path: Path) -> dict[str, dict[str, Any]]:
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
