"""Packs a folder so that the same files always give the same bytes.

What PATH holds: its tasks, named as the server names them, and the archive to send.
"""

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


def contents_of(folder: Path) -> list[Path]:
    """What would be packed, relative to the folder."""
    found = list(islice(_below(folder), MAX_ENTRIES + 1))
    if len(found) > MAX_ENTRIES:
        raise ConfigError(f"{folder}: has over {MAX_ENTRIES:,} files and folders, which is more than a job may have.")
    return [path.relative_to(folder) for path in found]


def pack(folder: Path, contents: list[Path], archive: Path) -> None:
    with (
        archive.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for name in contents:
            entry = _entry(folder, name)
            if entry.isfile():
                with (folder / name).open("rb") as content:
                    tar.addfile(entry, content)
            else:
                tar.addfile(entry)


def _below(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name not in (".git", ".DS_Store"):
            yield path
            if path.is_dir() and not path.is_symlink():
                yield from _below(path)


def _entry(folder: Path, name: Path) -> tarfile.TarInfo:
    """With no time and no owner. Of the mode, only whether it is executable."""
    path, entry = folder / name, tarfile.TarInfo(name.as_posix())
    facts = path.lstat()
    entry.mode = 0o755 if facts.st_mode & stat.S_IXUSR else 0o644
    if stat.S_ISLNK(facts.st_mode):
        entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)  # noqa: PTH115 - a Path would tidy it
        _check_link(folder, name, entry.linkname)
    elif stat.S_ISDIR(facts.st_mode):
        entry.type = tarfile.DIRTYPE
    elif stat.S_ISREG(facts.st_mode):
        entry.size = facts.st_size
    else:
        raise ConfigError(f"{path}: is a pipe, a socket or a device, which cannot be sent.")
    return entry


def _check_link(folder: Path, name: Path, target: str) -> None:
    climbs_out = Path(os.path.normpath(name.parent / target)).parts[:1] == ("..",)
    ends_inside = Path(os.path.realpath(folder / name)).is_relative_to(folder.resolve())
    if Path(target).is_absolute() or climbs_out or not ends_inside:
        problem = f"links to {target}, and a link must be relative and stay inside {folder}"
        raise ConfigError(f"{folder / name}: {problem}. Put a copy in its place.")


@dataclass(frozen=True)
class Tasks:
    source: Path | str  # an archive on this machine, or the URL of one
    slug: str
    chosen: list[str] | None  # None is all
    count: int | None  # None until the server has fetched it


def tasks_at(given: str, patterns: Sequence[str], scratch: Path) -> Tasks:
    if "://" in given:
        if not is_http_url(given):
            raise ConfigError("The URL of an archive must be http or https, in ASCII and without spaces.")
        # The suffix stays: a dataset that had its slug for the name of a task would run that task alone.
        return Tasks(given, _slug(urlsplit(given).path.rpartition("/")[2]), list(patterns) or None, None)
    try:
        return _local(Path(given), patterns, scratch / "tasks.tar.gz")
    except OSError as error:
        raise ConfigError(f"{error.filename or given}: cannot be read: {error.strerror or error}.") from None
    except RecursionError:
        raise ConfigError(f"{given}: its folders are nested too deeply.") from None


def _local(path: Path, patterns: Sequence[str], packed: Path) -> Tasks:
    is_folder = path.is_dir()
    contents = contents_of(path) if is_folder else _listed(path)
    if not (folders := _task_folders(contents)):
        raise ConfigError(f"{path}: holds no task. A task is a folder with a task.toml, and a dataset holds several.")
    slug = _slug(re.sub(r"\.(tar\.gz|tgz|tar|zip)$", "", path.resolve().name))
    if len(folders) == 1:
        slug = _slug(folders[0].name or slug)
        names = [slug]
    else:
        common = os.path.commonpath(folders)
        names = [folder.relative_to(common).as_posix() for folder in folders]
    chosen = _matching(names, patterns, path) if patterns else names
    if is_folder:
        pack(path, contents, packed)
    is_ambiguous = len(names) > 1 and slug in names  # the server would run that task alone
    return Tasks(packed if is_folder else path, slug, chosen if patterns or is_ambiguous else None, len(chosen))


def _listed(archive: Path) -> list[Path]:
    if archive.name == "task.toml":
        raise ConfigError(f"{archive}: give the folder that holds it.")
    try:
        return [Path(entry.name) for entry in islice(read_entries(archive, lambda size: None), MAX_ENTRIES + 1)]
    except ARCHIVE_ERRORS:
        raise ConfigError(f"{archive}: is damaged, or is neither a tar.gz nor a zip.") from None


def _task_folders(contents: Iterable[Path]) -> list[PurePath]:
    """A task.toml inside a task is one of that task's files."""
    folders = {PurePath(*path.parts[path.is_absolute() : -1]) for path in contents if path.name == "task.toml"}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def _matching(names: list[str], patterns: Sequence[str], path: Path) -> list[str]:
    wanted: set[str] = set()
    for pattern in (pattern.rstrip("/") for pattern in patterns):
        if not (found := [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]):
            held = ", ".join(names[:10]) + ", ..." * (len(names) > 10)
            raise ConfigError(f"--task: {path} has no task `{pattern}`. It holds: {held}.")
        wanted.update(found)
    return [name for name in names if name in wanted]


def _slug(name: str) -> str:
    return "".join(filter(str.isprintable, name))[:256] or "tasks"
