"""Reads the Dockerfile instructions that can be followed without an image: WORKDIR, ENV, ARG and plain COPY."""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

_VARIABLE = re.compile(r"(?<!\\)\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
_HEREDOC = re.compile(r"""(?<!<)<<-?["']?([A-Za-z_]\w*)""")
_MAX_VALUE_CHARS = 100_000


class DockerfileError(ValueError):
    """A line of a Dockerfile is invalid."""


@dataclass
class ParsedDockerfile:
    """The environment, working directory and copies that a Dockerfile asks for, and the lines that were skipped."""

    env: dict[str, str]
    workdir: str | None = None
    copies: list[tuple[Path, str]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def read_dockerfile(path: Path, parsed: ParsedDockerfile) -> None:
    """Apply a Dockerfile's last stage to `parsed`."""
    lines = list(_instructions(path.read_text(encoding="utf-8-sig", errors="replace")))
    last_stage = max((index for index, (verb, _) in enumerate(lines) if verb == "FROM"), default=-1)
    arguments: dict[str, str] = {}
    for verb, rest in lines[last_stage + 1 :]:
        try:
            if not _apply(verb, rest, parsed, arguments, path.parent.resolve()):
                parsed.skipped.append(f"{verb} {rest}"[:200])
        except ValueError as error:
            raise DockerfileError(f"The Dockerfile's line `{verb} {rest[:200]}` cannot be followed: {error}") from None


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    lines = (line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#"))
    for line in lines:
        parts = [line.rstrip()]
        while parts[-1].endswith("\\"):
            parts[-1:] = parts[-1][:-1], next(lines, "").rstrip()
        verb, rest, *_ = *"".join(parts).split(maxsplit=1), "", ""
        for end in _HEREDOC.findall(rest):
            next((inner for inner in lines if inner.strip() == end), None)
        yield verb.upper(), rest


def _apply(verb: str, rest: str, parsed: ParsedDockerfile, arguments: dict[str, str], context: Path) -> bool:
    if verb not in ("WORKDIR", "ENV", "ARG", "COPY"):
        return False
    known = arguments | parsed.env
    flags, rest = re.findall(r"((?:--\S+\s+)*)(.*)", rest)[0]
    words = [_expanded(str(each), known) for each in (json.loads(rest) if rest.startswith("[") else shlex.split(rest))]
    if not words:
        raise ValueError("it names nothing")
    if verb == "WORKDIR":
        parsed.workdir = posixpath.normpath(posixpath.join(parsed.workdir or "/", " ".join(words)))
    elif verb == "ENV" and "=" not in words[0]:
        parsed.env[words[0]] = " ".join(words[1:])
    elif verb in ("ENV", "ARG"):
        (parsed.env if verb == "ENV" else arguments).update(each.partition("=")[::2] for each in words)
    elif "--from" in flags or _HEREDOC.search(rest):
        return False
    else:
        target = posixpath.join(parsed.workdir or "/", words[-1])
        parsed.copies += [(source, target) for pattern in words[:-1] for source in _sources(pattern, context)]
    return True


def _expanded(text: str, known: Mapping[str, str]) -> str:
    remaining = _MAX_VALUE_CHARS

    def value(found: re.Match[str]) -> str:
        nonlocal remaining
        result = known.get(found[1] or found[2]) or found[3] or ""
        if (remaining := remaining - len(result)) < 0:
            raise ValueError(f"a value is longer than {_MAX_VALUE_CHARS:,} characters")
        return result

    return _VARIABLE.sub(value, text)


def _sources(pattern: str, context: Path) -> list[Path]:
    inside = posixpath.normpath(f"/{pattern}").lstrip("/")  # as in Docker, ".." stops at the context
    found = sorted(context.glob(inside)) if inside else [context]
    if not found or not all(path.resolve().is_relative_to(context) for path in found):
        raise ValueError(f"{pattern} is not in {context.name}/")
    return found
