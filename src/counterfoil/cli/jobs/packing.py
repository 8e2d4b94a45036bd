"""Packs a folder so that the same files always give the same bytes."""

import gzip
import os
import stat
import tarfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from counterfoil.errors import ConfigError
from counterfoil.runs.unpack import MAX_ENTRIES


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
