"""Generates and hashes keys, login tokens and passwords."""

import hashlib
import re
import secrets
import unicodedata

from argon2 import PasswordHasher
from argon2.exceptions import VerifyMismatchError

ADMIN_KEY = "COUNTERFOIL_ADMIN_KEY"  # the variable that sets the first admin key
ANY_KEY = re.compile(rb"sk-[0-9a-f]{64}")  # matches what `new_key` returns

_ARGON2 = PasswordHasher(time_cost=2, memory_cost=19 << 10, parallelism=1)


def new_key() -> str:
    return f"sk-{secrets.token_hex(32)}"


def new_login_token() -> str:
    return f"login-{secrets.token_hex(32)}"


def hash_key(key: str) -> str:
    """Hash a key or token. It is long and random, so a fast hash protects it as well as a slow one would."""
    return hashlib.sha256(key.encode()).hexdigest()


def hash_password(password: str) -> str:
    # Keyboards differ in how they encode an accented letter.
    return _ARGON2.hash(unicodedata.normalize("NFKC", password))


def verify_password(password: str, stored_hash: str | None) -> bool:
    if stored_hash is None:
        hash_password(password)  # so that the time taken does not tell which names exist
        return False
    try:
        return _ARGON2.verify(stored_hash, unicodedata.normalize("NFKC", password))
    except VerifyMismatchError:
        return False
