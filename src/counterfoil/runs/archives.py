"""Reads tar.gz and zip archives, and extracts untrusted ones into a single directory within size limits."""

import errno
import gzip
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Literal, NamedTuple, cast

from counterfoil.runs.errors import RunError

Kind = Literal["file", "directory", "symlink", "hardlink", "special"]

# What reading a damaged archive raises.
_FORMAT_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, gzip.BadGzipFile)
ARCHIVE_ERRORS = (*_FORMAT_ERRORS, EOFError, ValueError, NotImplementedError)
_MAX_HEADER_BYTES = 16 << 20  # a zip's central directory, or one extended header of a tar
_MAX_LINK_BYTES = 4096
_UTF8_FLAG = 0x800
MAX_ENTRIES = 100_000
MAX_DEPTH = 64
_NAME_ERRNOS = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENOENT, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)


class Entry(NamedTuple):
    """One file, directory or link in an archive."""

    name: str
    kind: Kind
    size: int
    is_executable: bool
    open: Callable[[], IO[bytes] | None]
    target: str = ""  # set only for a link


class _BoundedReader:
    """A file that refuses huge reads, because tarfile and zipfile load a header of any declared size into memory."""

    def __init__(self, file: BufferedIOBase, check_position: Callable[[int], None]) -> None:
        self._file = file
        self._check_position = check_position
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > _MAX_HEADER_BYTES:
            raise RunError("ArchiveTooLarge", f"A header in the archive is over {_MAX_HEADER_BYTES >> 20} MiB.")
        self._check_position(self.tell())
        return self._file.read(size)


def read_entries(archive: Path, check_size: Callable[[int], None]) -> Iterator[Entry]:
    """Yield an archive's entries. Each can be opened only until the next one is read.

    `check_size` is called with the bytes decompressed so far, and raises if they are too many.
    """
    with archive.open("rb") as file:
        magic = file.peek()
        if magic.startswith(b"PK"):
            with zipfile.ZipFile(cast(IO[bytes], _BoundedReader(file, lambda _: None))) as zipped:
                yield from map(partial(_from_zip, zipped), zipped.infolist())
            return
        inflated = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
        with tarfile.open(fileobj=cast(IO[bytes], _BoundedReader(inflated, check_size)), mode="r:") as tar:
            yield from map(partial(_from_tar, tar), tar)
        while inflated.read(1 << 20):  # gzip's checksum comes last
            check_size(inflated.tell())


def _from_tar(tar: tarfile.TarFile, member: tarfile.TarInfo) -> Entry:
    kinds: dict[Kind, bool] = {
        "file": member.isfile(),
        "directory": member.isdir(),
        "symlink": member.issym(),
        "hardlink": member.islnk(),
    }
    kind: Kind = next((kind for kind, fits in kinds.items() if fits), "special")
    is_executable = bool(member.mode & stat.S_IXUSR)
    return Entry(member.name, kind, member.size, is_executable, partial(tar.extractfile, member), member.linkname)


def _from_zip(zipped: zipfile.ZipFile, member: zipfile.ZipInfo) -> Entry:
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise RunError("InvalidArchive", "The zip is encrypted, or not compressed with deflate.")
    name, mode = _zip_name(member).replace("\\", "/"), member.external_attr >> 16  # as PowerShell writes them
    entry = Entry(name, "file", member.file_size, bool(mode & stat.S_IXUSR), partial(zipped.open, member))
    if stat.S_ISLNK(mode):
        with zipped.open(member) as link:
            return entry._replace(kind="symlink", target=link.read(_MAX_LINK_BYTES).decode(errors="replace"))
    return entry._replace(kind="directory") if name.endswith("/") else entry


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Decode an entry's name. Some programs write UTF-8 without the flag, and zipfile reads it as code page 437."""
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def unpack(archive: Path, root: Path, limit_mb: int, check: Callable[[], None]) -> None:
    """Extract an archive into the new directory `root`, or raise RunError. `check` can raise to cancel the work."""
    root.mkdir()
    try:
        _Unpacker(root.resolve(), limit_mb, check).extract(archive)
    except (*ARCHIVE_ERRORS, RecursionError):
        raise RunError("InvalidArchive", "The archive is damaged, or is neither a tar.gz nor a zip.") from None
    except OSError as error:
        if error.errno not in _NAME_ERRNOS:
            raise
        raise RunError("InvalidArchive", f"The archive has a name that cannot be used: {error.strerror}.") from None


class _Unpacker:
    def __init__(self, root: Path, limit_mb: int, check: Callable[[], None]) -> None:
        self._top = root
        self._limit_mb = limit_mb
        self._check = check
        self._size = 0
        self._links: dict[Path, Entry] = {}

    def extract(self, archive: Path) -> None:
        for count, entry in enumerate(read_entries(archive, self._check_size), 1):
            self._check()
            if count > MAX_ENTRIES:
                raise RunError("ArchiveTooLarge", f"The archive has over {MAX_ENTRIES:,} entries.")
            self._add_size(entry.size)
            path = self._safe_path(entry.name, entry, "escapes its directory")
            if not _is_macos_metadata(path.relative_to(self._top)):
                self._write(entry, path)
        # Links come last, so that nothing is ever written through one.
        for path, entry in self._links.items():
            self._refuse_outside(path.parent, entry)
            path.symlink_to(entry.target)
        for path, entry in self._links.items():
            self._refuse_outside(path, entry)

    def _write(self, entry: Entry, path: Path) -> None:
        (path if entry.kind == "directory" else path.parent).mkdir(parents=True, exist_ok=True)
        match entry.kind:
            case "file":
                source = entry.open()
                assert source is not None
                with source, path.open("wb") as file:
                    shutil.copyfileobj(source, file)
                path.chmod(0o755 if entry.is_executable else 0o644)
            case "hardlink":
                original = self._safe_path(entry.target, entry, "links outside its directory")
                self._add_size(original.stat().st_size)
                shutil.copy(original, path)
            case "symlink" if entry.target.startswith("/"):
                raise _unsafe(entry, "links outside its directory")
            case "symlink":
                self._links[path] = entry
            case "special":
                raise _unsafe(entry, "is a device or a pipe")

    def _safe_path(self, name: str, entry: Entry, problem: str) -> Path:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).is_absolute():
            raise _unsafe(entry, problem)
        if len(path.parts) > MAX_DEPTH:
            raise _unsafe(entry, f"is over {MAX_DEPTH} directories deep")
        return self._top / path

    def _refuse_outside(self, path: Path, entry: Entry) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(self._top):
            raise _unsafe(entry, "links outside its directory")

    def _add_size(self, size: int) -> None:
        self._size += max(size, 0)
        self._check_size(self._size)

    def _check_size(self, size: int) -> None:
        if size > self._limit_mb << 20:
            raise RunError("ArchiveTooLarge", f"The archive inflates past the limit of {self._limit_mb:,} MiB.")


def _is_macos_metadata(path: Path) -> bool:
    return "__MACOSX" in path.parts or path.name == ".DS_Store" or path.name.startswith("._")


def _unsafe(entry: Entry, problem: str) -> RunError:
    return RunError("UnsafeArchive", f"The archive's entry {entry.name[:200]!r} {problem}.")
