"""Copies files out of a sandbox. Only plain files and directories are copied, so its links never reach the host."""

import fnmatch
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import IO

MAX_FILES = 50_000
MAX_DEPTH = 64
NOTE = "left-out.txt"
_MAX_NOTES = 1000


class ExtractLimit:
    """Extracts tar streams within a total size and file count, and lists what it skips in the file `notes`."""

    def __init__(self, size: int, notes: Path) -> None:
        self._size, self._files, self._notes, self._noted = size, MAX_FILES, notes, 0

    def unpack(self, stream: IO[bytes], source: str, target: Path, exclude: Sequence[str] = ()) -> None:
        """Extract a tar stream whose first entry, a file or a directory, becomes `target`."""
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                parts = PurePosixPath(member.name).parts
                parts = parts if member.name.startswith("./") else ()
                if ".." in parts or _matches(parts, exclude):
                    continue
                if problem := self._extract(archive, member, target.joinpath(*parts), len(parts)):
                    self._note(f"{str(PurePosixPath(source, *parts))!r}: {problem}")
                if self._files < 0:
                    return

    def _extract(self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path, depth: int) -> str | None:
        self._files -= 1
        if self._files < 0:
            return f"it and all after it are past the limit of {MAX_FILES:,} files"
        if not (member.isdir() or member.isreg()):
            return f"a link to {member.linkname!r}" if member.linkname else "not a plain file"
        if depth > MAX_DEPTH:
            return f"more than {MAX_DEPTH} directories deep"
        try:
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
                return None
            growth = member.size - (path.stat().st_size if path.is_file() else 0)
            if growth > self._size:
                return "past the limit that artifacts_mb sets"
            self._size -= growth
            path.parent.mkdir(parents=True, exist_ok=True)
            archive.makefile(member, str(path))
            path.chmod(0o755 if member.mode & 0o100 else 0o644)
        except OSError as error:
            return error.strerror
        return None

    def _note(self, line: str) -> None:
        self._noted += 1
        if self._noted <= _MAX_NOTES or self._files < 0:
            with self._notes.open("a") as notes:
                print(line, file=notes)


def _matches(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    """Match like tar's --exclude: a pattern may match any sequence of whole path components."""
    path = "/".join(("", ".", *parts, ""))
    return bool(parts) and any(fnmatch.fnmatchcase(path, f"*/{pattern.strip('/')}/*") for pattern in patterns)
