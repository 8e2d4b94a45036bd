"""Creates files that only their owner can read, and reads files that users save."""

import codecs
import os
from contextlib import suppress
from pathlib import Path


def private_opener(path: str, flags: int) -> int:
    """Open a file for its owner only, creating its directory. Pass this as the `opener` of `open`."""
    Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.open(path, flags, 0o600)


def create_once(path: Path, content: bytes) -> None:
    """Create a file unless it exists. If processes race, one wins, and none sees a partial file."""
    if path.exists():
        return
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    with open(draft, "xb", opener=private_opener) as file:
        file.write(content)
    try:
        flush_to_disk(draft)
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()


def read_user_text(path: Path, errors: str = "strict") -> str:
    """Read a file as UTF-8, or as the UTF-16 that PowerShell's `>` writes."""
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    return content.decode(errors=errors)


def flush_to_disk(path: Path) -> None:
    with suppress(FileNotFoundError), path.open("r+b") as file:
        os.fsync(file.fileno())
