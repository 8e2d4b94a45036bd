"""Expands an archive that nobody vouches for, inside one folder and within limits."""

import errno
import os
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

from counterfoil.runs.archive_entries import DAMAGE, Entry, entries_of
from counterfoil.runs.errors import RunError

MAX_ENTRIES = 100_000
MAX_DEPTH = 64
_CLASHES = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENOENT, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)


def unpack(archive: Path, top: Path, limit_mb: int, check: Callable[[], None]) -> None:
    """`check` raises to call it off."""
    top.mkdir()
    try:
        _Unpacking(top.resolve(), limit_mb, check).take(archive)
    except (*DAMAGE, RecursionError):
        raise RunError("InvalidArchive", "The archive is damaged, or is neither a tar.gz nor a zip.") from None
    except OSError as error:
        if error.errno not in _CLASHES:
            raise
        raise RunError("InvalidArchive", f"The archive has a name that cannot be used: {error.strerror}.") from None


class _Unpacking:
    def __init__(self, top: Path, limit_mb: int, check: Callable[[], None]) -> None:
        self._top = top
        self._limit_mb = limit_mb
        self._check = check
        self._size = 0
        self._links: dict[Path, Entry] = {}

    def take(self, archive: Path) -> None:
        for count, entry in enumerate(entries_of(archive, self._check_size), 1):
            self._check()
            if count > MAX_ENTRIES:
                raise RunError("ArchiveTooLarge", f"The archive has over {MAX_ENTRIES:,} entries.")
            self._grow(entry.size)
            path = self._place(entry.name, entry, "escapes its folder")
            if not _is_litter(path.relative_to(self._top)):
                self._write(entry, path)
        # Links come last, so that nothing is ever written through one.
        for path, entry in self._links.items():
            self._refuse_outside(path.parent, entry)
            path.symlink_to(entry.target)
        for path, entry in self._links.items():
            self._refuse_outside(path, entry)

    def _write(self, entry: Entry, path: Path) -> None:
        (path if entry.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
        match entry.kind:
            case "file":
                source = entry.open()
                assert source is not None
                with source, path.open("wb") as file:
                    shutil.copyfileobj(source, file)
                path.chmod(0o755 if entry.is_executable else 0o644)
            case "hardlink":
                original = self._place(entry.target, entry, "links outside its folder")
                self._grow(original.stat().st_size)
                shutil.copy(original, path)
            case "symlink" if entry.target.startswith("/"):
                raise _unsafe(entry, "links outside its folder")
            case "symlink":
                self._links[path] = entry
            case "special":
                raise _unsafe(entry, "is a device or a pipe")

    def _place(self, name: str, entry: Entry, offence: str) -> Path:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).is_absolute():
            raise _unsafe(entry, offence)
        if len(path.parts) > MAX_DEPTH:
            raise _unsafe(entry, f"is over {MAX_DEPTH} folders deep")
        return self._top / path

    def _refuse_outside(self, path: Path, entry: Entry) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(self._top):
            raise _unsafe(entry, "links outside its folder")

    def _grow(self, size: int) -> None:
        self._size += max(size, 0)
        self._check_size(self._size)

    def _check_size(self, size: int) -> None:
        if size > self._limit_mb << 20:
            raise RunError("ArchiveTooLarge", f"The archive inflates past the limit of {self._limit_mb:,} MiB.")


def _is_litter(path: Path) -> bool:
    """What macOS adds to an archive."""
    return "__MACOSX" in path.parts or path.name == ".DS_Store" or path.name.startswith("._")


def _unsafe(entry: Entry, offence: str) -> RunError:
    return RunError("UnsafeArchive", f"The archive's entry {entry.name[:200]!r} {offence}.")
