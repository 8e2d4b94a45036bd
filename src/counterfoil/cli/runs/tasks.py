"""Finds the tasks at a path or URL, names them as the server does, and packs a directory for upload."""

import gzip
import os
import re
import stat
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path, PurePath
from urllib.parse import urlsplit

from counterfoil.config.checks import is_http_url
from counterfoil.core.errors import ConfigError
from counterfoil.runs.archives import ARCHIVE_ERRORS, MAX_ENTRIES, read_entries


def _list_directory(directory: Path) -> list[Path]:
    """List the paths to pack, relative to the directory."""
    found = list(islice(_walk(directory), MAX_ENTRIES + 1))
    if len(found) > MAX_ENTRIES:
        raise ConfigError(f"{directory}: has over {MAX_ENTRIES:,} files and directories, the limit for a job.")
    return [path.relative_to(directory) for path in found]


def _pack(directory: Path, contents: list[Path], archive: Path) -> None:
    """Write a tar.gz reproducibly: the same files always give the same bytes."""
    with (
        archive.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for name in contents:
            entry = _entry(directory, name)
            if entry.isfile():
                with (directory / name).open("rb") as content:
                    tar.addfile(entry, content)
            else:
                tar.addfile(entry)


def _walk(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.name not in (".git", ".DS_Store"):
            yield path
            if path.is_dir() and not path.is_symlink():
                yield from _walk(path)


def _entry(directory: Path, name: Path) -> tarfile.TarInfo:
    """Build a tar entry with no time or owner, and only the executable bit of the mode."""
    path, entry = directory / name, tarfile.TarInfo(name.as_posix())
    info = path.lstat()
    entry.mode = 0o755 if info.st_mode & stat.S_IXUSR else 0o644
    if stat.S_ISLNK(info.st_mode):
        entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)  # noqa: PTH115 - a Path would tidy it
        _check_link(directory, name, entry.linkname)
    elif stat.S_ISDIR(info.st_mode):
        entry.type = tarfile.DIRTYPE
    elif stat.S_ISREG(info.st_mode):
        entry.size = info.st_size
    else:
        raise ConfigError(f"{path}: is a pipe, a socket or a device, which cannot be sent.")
    return entry


def _check_link(directory: Path, name: Path, target: str) -> None:
    climbs_out = Path(os.path.normpath(name.parent / target)).parts[:1] == ("..",)
    ends_inside = Path(os.path.realpath(directory / name)).is_relative_to(directory.resolve())
    if Path(target).is_absolute() or climbs_out or not ends_inside:
        problem = f"links to {target}, and a link must be relative and stay inside {directory}"
        raise ConfigError(f"{directory / name}: {problem}. Put a copy in its place.")


@dataclass(frozen=True)
class Tasks:
    """The archive to submit, and the tasks selected from it."""

    source: Path | str  # an archive on this machine, or the URL of one
    slug: str
    chosen: list[str] | None  # None means all
    count: int | None  # None until the server has fetched it


def find_tasks(given: str, patterns: Sequence[str], scratch: Path) -> Tasks:
    if "://" in given:
        if not is_http_url(given):
            raise ConfigError("The URL of an archive must be http or https, in ASCII and without spaces.")
        # Keep the suffix: if the slug matched the name of a task, the server would run only that task.
        return Tasks(given, _slug(urlsplit(given).path.rpartition("/")[2]), list(patterns) or None, None)
    try:
        return _local(Path(given), patterns, scratch / "tasks.tar.gz")
    except OSError as error:
        raise ConfigError(f"{error.filename or given}: cannot be read: {error.strerror or error}.") from None
    except RecursionError:
        raise ConfigError(f"{given}: its directories are nested too deeply.") from None


def _local(path: Path, patterns: Sequence[str], packed: Path) -> Tasks:
    is_directory = path.is_dir()
    contents = _list_directory(path) if is_directory else _list_archive(path)
    if not (directories := _task_directories(contents)):
        raise ConfigError(f"{path}: contains no task. A task is a directory with a task.toml.")
    slug = _slug(re.sub(r"\.(tar\.gz|tgz|tar|zip)$", "", path.resolve().name))
    if len(directories) == 1:
        slug = _slug(directories[0].name or slug)
        names = [slug]
    else:
        common = os.path.commonpath(directories)
        names = [directory.relative_to(common).as_posix() for directory in directories]
    chosen = _matching(names, patterns, path) if patterns else names
    if is_directory:
        _pack(path, contents, packed)
    is_ambiguous = len(names) > 1 and slug in names  # the server would run that task alone
    return Tasks(packed if is_directory else path, slug, chosen if patterns or is_ambiguous else None, len(chosen))


def _list_archive(archive: Path) -> list[Path]:
    if archive.name == "task.toml":
        raise ConfigError(f"{archive}: give the directory that contains it.")
    try:
        return [Path(entry.name) for entry in islice(read_entries(archive, lambda size: None), MAX_ENTRIES + 1)]
    except ARCHIVE_ERRORS:
        raise ConfigError(f"{archive}: is damaged, or is neither a tar.gz nor a zip.") from None


def _task_directories(contents: Iterable[Path]) -> list[PurePath]:
    """Return the tasks' directories. A task.toml inside a task is only one of that task's files."""
    directories = {PurePath(*path.parts[path.is_absolute() : -1]) for path in contents if path.name == "task.toml"}
    return sorted(directory for directory in directories if directories.isdisjoint(directory.parents))


def _matching(names: list[str], patterns: Sequence[str], path: Path) -> list[str]:
    matched: set[str] = set()
    for pattern in (pattern.rstrip("/") for pattern in patterns):
        if not (found := [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]):
            available = ", ".join(names[:10]) + ", ..." * (len(names) > 10)
            raise ConfigError(f"--task: {path} has no task `{pattern}`. It contains: {available}.")
        matched.update(found)
    return [name for name in names if name in matched]


def _slug(name: str) -> str:
    return "".join(filter(str.isprintable, name))[:256] or "tasks"
