"""Atomic file writes, file locks, and paths that users give."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Write to a temporary file, sync it and rename it to `path`. A failure leaves any earlier file unchanged."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.touch(mode=mode)
        with temporary.open("wb", buffering=1 << 20) as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # which tells it from one that a crash left
            yield file
            file.flush()
            os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Lock a file or directory. Without `wait`, raise `BlockingIOError` if it is locked already."""
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)


def resolve_path(path: str | Path, directory: Path = Path()) -> Path:
    """Make a user's path absolute, relative to `directory`. Expand `~`, but do not follow symbolic links."""
    return (directory / os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's own raises for an unknown user


def default_data_dir(env: Mapping[str, str]) -> Path:
    return Path(env.get("XDG_DATA_HOME") or "~/.local/share", "counterfoil")
