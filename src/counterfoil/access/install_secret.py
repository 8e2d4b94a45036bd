"""The installation's secret, from which its other keys are derived. It is never stored in the database."""

import hmac
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from counterfoil.core.errors import ConfigError
from counterfoil.core.files import atomic_write

VARIABLE = "COUNTERFOIL_SECRET"
FILE = "secret"
SAFE_LENGTH = 32
_SEAL_VERSION = b"\x01"


@dataclass(frozen=True)
class InstallSecret:
    """The secret's text, with the methods that derive keys from it and encrypt with them."""

    text: str = field(repr=False)
    source: str  # the variable's name, or the file's path

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(os.fsencode(self.text), f"counterfoil 1 {purpose}".encode(), "sha256")

    def fingerprint(self, text: str) -> str:
        """Return a keyed hash, so that someone who has only the database cannot guess the text."""
        return hmac.digest(self.derive("fingerprints"), os.fsencode(text), "sha256")[:16].hex()

    def seal(self, purpose: str, plain: bytes) -> bytes:
        """Encrypt a value for the database. The result is a version byte, a nonce, then the AES-GCM ciphertext."""
        nonce = secrets.token_bytes(12)
        return _SEAL_VERSION + nonce + AESGCM(self.derive(purpose)).encrypt(nonce, plain, None)

    def unseal(self, purpose: str, sealed: bytes) -> bytes:
        try:
            return AESGCM(self.derive(purpose)).decrypt(sealed[1:13], sealed[13:], None)
        except InvalidTag:
            raise ConfigError(f"What is stored for {purpose} was encrypted with a different secret.") from None


def find_secret(data_dir: Path, env: Mapping[str, str]) -> InstallSecret | None:
    """Return the secret from the environment or the data directory, or None if neither has one."""
    if text := env.get(VARIABLE, "").strip():
        return InstallSecret(text, VARIABLE)
    path = data_dir / FILE
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8. Restore it from a backup") from None
    return InstallSecret(text, str(path)) if text else None


def make_secret(data_dir: Path) -> InstallSecret:
    """Generate a secret and write it to disk. An existing secret file is renamed, not overwritten."""
    path, text = data_dir / FILE, f"counterfoil-secret-1-{secrets.token_hex(32)}"
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.exists():
            path.rename(path.with_name(f"{FILE}.retired-{path.stat().st_mtime_ns}"))
        with atomic_write(path) as file:
            file.write(f"{text}\n".encode())
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written: {error.strerror}") from None
    return InstallSecret(text, str(path))
