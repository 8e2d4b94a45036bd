"""How keys are made and recognised."""

import hashlib
import secrets


def new_key() -> str:
    return f"sk-{secrets.token_hex(32)}"


def hash_of(key: str) -> str:
    """A key is long and random, so a fast hash guards it as well as a slow one would."""
    return hashlib.sha256(key.encode()).hexdigest()
