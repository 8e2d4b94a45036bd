"""Files that only their owner can read, and files that users save."""

import codecs
import os
from contextlib import suppress
from pathlib import Path


def private(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.open(path, flags, 0o600)


def create_once(path: Path, content: bytes) -> None:
    """Makes the file unless it exists. Of several racing processes one wins, and none sees half a file."""
    if path.exists():
        return
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    with open(draft, "xb", opener=private) as file:
        file.write(content)
    try:
        flush_to_disk(draft)
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()


def read_saved(path: Path, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes."""
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    return content.decode(errors=errors)


def flush_to_disk(path: Path) -> None:
    with suppress(FileNotFoundError), path.open("r+b") as file:
        os.fsync(file.fileno())
