"""Reads the entries of a tar.gz or a zip, alike."""

import gzip
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Literal, NamedTuple, cast

from counterfoil.runs.errors import RunError

Kind = Literal["file", "folder", "symlink", "hardlink", "special"]

# What reading a damaged archive raises.
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, gzip.BadGzipFile, EOFError, ValueError, NotImplementedError)
_MAX_HEADER_BYTES = 16 << 20  # a zip's whole directory, or one extended header of a tar
_MAX_LINK_BYTES = 4096
_UTF8_FLAG = 0x800


class Entry(NamedTuple):
    name: str
    kind: Kind
    size: int
    is_executable: bool
    open: Callable[[], IO[bytes] | None]
    target: str = ""  # of a link


class _Bounded:
    """Both libraries read a header into memory whole, however large it says that it is."""

    def __init__(self, file: BufferedIOBase, check_position: Callable[[int], None]) -> None:
        self._file = file
        self._check_position = check_position
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > _MAX_HEADER_BYTES:
            raise RunError("ArchiveTooLarge", f"A header in the archive is over {_MAX_HEADER_BYTES >> 20} MiB.")
        self._check_position(self.tell())
        return self._file.read(size)


def entries_of(archive: Path, check_size: Callable[[int], None]) -> Iterator[Entry]:
    """`check_size` raises if the archive has inflated too far. An entry can be opened until the next is taken."""
    with archive.open("rb") as file:
        magic = file.peek()
        if magic.startswith(b"PK"):
            with zipfile.ZipFile(cast(IO[bytes], _Bounded(file, lambda _: None))) as zipped:
                yield from map(partial(_from_zip, zipped), zipped.infolist())
            return
        inflated = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
        with tarfile.open(fileobj=cast(IO[bytes], _Bounded(inflated, check_size)), mode="r:") as tar:
            yield from map(partial(_from_tar, tar), tar)
        while inflated.read(1 << 20):  # gzip's checksum comes last
            check_size(inflated.tell())


def _from_tar(tar: tarfile.TarFile, member: tarfile.TarInfo) -> Entry:
    kinds: dict[Kind, bool] = {
        "file": member.isfile(),
        "folder": member.isdir(),
        "symlink": member.issym(),
        "hardlink": member.islnk(),
    }
    kind: Kind = next((kind for kind, fits in kinds.items() if fits), "special")
    is_executable = bool(member.mode & stat.S_IXUSR)
    return Entry(member.name, kind, member.size, is_executable, partial(tar.extractfile, member), member.linkname)


def _from_zip(zipped: zipfile.ZipFile, member: zipfile.ZipInfo) -> Entry:
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise RunError("InvalidArchive", "The zip is encrypted, or not compressed with deflate.")
    name, mode = _name_of(member).replace("\\", "/"), member.external_attr >> 16  # as PowerShell writes them
    entry = Entry(name, "file", member.file_size, bool(mode & stat.S_IXUSR), partial(zipped.open, member))
    if stat.S_ISLNK(mode):
        with zipped.open(member) as link:
            return entry._replace(kind="symlink", target=link.read(_MAX_LINK_BYTES).decode(errors="replace"))
    return entry._replace(kind="folder") if name.endswith("/") else entry


def _name_of(member: zipfile.ZipInfo) -> str:
    """Some programs write UTF-8 without saying so, and zipfile then reads it as code page 437."""
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename
