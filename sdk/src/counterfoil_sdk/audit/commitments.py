"""Keyed hashes that commit to a value without revealing it, and their keys and salts."""

import hmac
import json
import os
from contextlib import suppress
from pathlib import Path

from counterfoil_sdk.errors import log
from counterfoil_sdk.files import create_once, private_opener, read_user_text
from counterfoil_sdk.settings import Settings

PLAIN, SALTED = "hmac-sha256", "hmac-sha256-salted"
SALT_FORMAT = 1


def canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def commit(key: str, encoded: str, salt: str | None = None) -> str:
    """Return the keyed hash of a value's canonical JSON, in hex."""
    message = encoded if salt is None else canonical({"s": salt, "v": encoded})
    return hmac.digest(key.encode(errors="surrogateescape"), message.encode(), "sha256").hex()


def estimate_tokens(encoded: str) -> int:
    by_length = len(encoded) // 4
    return by_length if encoded.count(" ") < by_length else max(by_length, len(encoded.split()))


def read_key(path: Path) -> str:
    try:
        key = read_user_text(path).removeprefix("\ufeff").strip()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text: a key file holds one line, such as 64 hex digits") from None
    if not key:
        raise ValueError(f"{path} is empty")
    return key


def commitment_key(settings: Settings) -> str:
    """Return the configured key, or else the key file's, created on first use. The API key is the last resort."""
    if settings.commitment_key:
        return settings.commitment_key
    try:
        create_once(settings.commitment_key_file, f"{os.urandom(32).hex()}\n".encode())
        return read_key(settings.commitment_key_file)
    except (OSError, ValueError) as error:
        log.warning(
            "counterfoil: the commitment key file %s cannot be read or created (%s). The API key is used instead, "
            "so the backend could test guesses at your prompts. Set COUNTERFOIL_COMMITMENT_KEY to prevent that.",
            settings.commitment_key_file,
            error,
        )
        return settings.api_key or ""


def new_salt(path: Path, event_id: str) -> str:
    """Create a salt and store it before it is used, because nothing can be proved without it."""
    salt = os.urandom(16).hex()
    line = f"{json.dumps({'event_id': event_id, 'salt': salt, 'version': SALT_FORMAT})}\n".encode()
    with open(path, "ab", opener=private_opener) as file:
        file.write(line)
    return salt


def read_salts(path: Path, event_ids: set[str]) -> dict[str, str]:
    salts = {}
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            with suppress(ValueError):  # a full disk can leave half an entry, which the next one then follows
                match json.loads(line[line.rfind("{") :]):
                    case {"event_id": str(event_id), "salt": str(salt)} if event_id in event_ids:
                        salts[event_id] = salt
    return salts
