"""Paths that users give, and files that nobody ever sees half of."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    """The file gets its name only once it is on the disk, so a failure leaves an earlier one as it was."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.touch(mode=mode)
        with unfinished.open("wb", buffering=1 << 20) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def resolve_path(path: str | Path, folder: Path = Path()) -> Path:
    """Where a path that a user wrote leads from `folder`. Its links stay as named."""
    return (folder / os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's own raises for an unknown user
