"""What a Dockerfile says that can be honoured without an image: WORKDIR, ENV, ARG and plain COPY."""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

_VARIABLE = re.compile(r"(?<!\\)\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
_HEREDOC = re.compile(r"""(?<!<)<<-?["']?([A-Za-z_]\w*)""")
_LONGEST_VALUE = 100_000


class DockerfileError(ValueError):
    pass


@dataclass
class ParsedDockerfile:
    env: dict[str, str]
    workdir: str | None = None
    copies: list[tuple[Path, str]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def read_dockerfile(path: Path, recipe: ParsedDockerfile) -> None:
    """Adds the last stage to `recipe`."""
    lines = list(_instructions(path.read_text(encoding="utf-8-sig", errors="replace")))
    last_stage = max((place for place, (word, _) in enumerate(lines) if word == "FROM"), default=-1)
    arguments: dict[str, str] = {}
    for word, rest in lines[last_stage + 1 :]:
        try:
            if not _apply(word, rest, recipe, arguments, path.parent.resolve()):
                recipe.skipped.append(f"{word} {rest}"[:200])
        except ValueError as error:
            raise DockerfileError(f"The Dockerfile's line `{word} {rest[:200]}` cannot be followed: {error}") from None


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    lines = (line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#"))
    for line in lines:
        pieces = [line.rstrip()]
        while pieces[-1].endswith("\\"):
            pieces[-1:] = pieces[-1][:-1], next(lines, "").rstrip()
        word, rest, *_ = *"".join(pieces).split(maxsplit=1), "", ""
        for end in _HEREDOC.findall(rest):
            next((inner for inner in lines if inner.strip() == end), None)
        yield word.upper(), rest


def _apply(word: str, rest: str, recipe: ParsedDockerfile, arguments: dict[str, str], context: Path) -> bool:
    if word not in ("WORKDIR", "ENV", "ARG", "COPY"):
        return False
    known = arguments | recipe.env
    flags, rest = re.findall(r"((?:--\S+\s+)*)(.*)", rest)[0]
    words = [_expanded(str(each), known) for each in (json.loads(rest) if rest.startswith("[") else shlex.split(rest))]
    if not words:
        raise ValueError("it names nothing")
    if word == "WORKDIR":
        recipe.workdir = posixpath.normpath(posixpath.join(recipe.workdir or "/", " ".join(words)))
    elif word == "ENV" and "=" not in words[0]:
        recipe.env[words[0]] = " ".join(words[1:])
    elif word in ("ENV", "ARG"):
        (recipe.env if word == "ENV" else arguments).update(each.partition("=")[::2] for each in words)
    elif "--from" in flags or _HEREDOC.search(rest):
        return False
    else:
        target = posixpath.join(recipe.workdir or "/", words[-1])
        recipe.copies += [(source, target) for pattern in words[:-1] for source in _sources(pattern, context)]
    return True


def _expanded(text: str, known: Mapping[str, str]) -> str:
    room = _LONGEST_VALUE

    def value(found: re.Match[str]) -> str:
        nonlocal room
        result = known.get(found[1] or found[2]) or found[3] or ""
        if (room := room - len(result)) < 0:
            raise ValueError(f"a value is longer than {_LONGEST_VALUE:,} characters")
        return result

    return _VARIABLE.sub(value, text)


def _sources(pattern: str, context: Path) -> list[Path]:
    inside = posixpath.normpath(f"/{pattern}").lstrip("/")  # as in Docker, ".." stops at the context
    found = sorted(context.glob(inside)) if inside else [context]
    if not found or not all(path.resolve().is_relative_to(context) for path in found):
        raise ValueError(f"{pattern} is not in {context.name}/")
    return found
