"""Reads the checkpoint and the verifier key that a user saved earlier."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from counterfoil.ledger.errors import Unverifiable

if TYPE_CHECKING:
    from counterfoil.ledger.checkpoint import Checkpoint, VerifierKey

Parsed = TypeVar("Parsed")

_MAX_CHARACTERS = 1 << 16


def read_checkpoint(path: Path) -> "Checkpoint":
    from counterfoil.ledger.checkpoint import Checkpoint

    return _parse(Checkpoint.parse, _read_text(path, str(path)), str(path))


def read_verifier_key(given: str) -> "VerifierKey":
    """Read a key, given directly or as a file. Errors never quote it, since it may be the secret by mistake."""
    from counterfoil.ledger.checkpoint import VerifierKey

    is_file = given.count("+") < 2
    return _parse(
        VerifierKey.parse, _read_text(Path(given), "--key: is no key, and as a file") if is_file else given, "--key"
    )


def _read_text(path: Path, name: str) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MAX_CHARACTERS)
    except OSError as error:
        raise Unverifiable(f"{name}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Unverifiable(f"{name}: is not UTF-8. Save it as UTF-8") from None


def _parse(parse: Callable[[str], Parsed], text: str, name: str) -> Parsed:
    try:
        return parse(text)
    except Unverifiable as error:
        raise Unverifiable(f"{name}: {error if text.strip() else 'is empty'}") from None
