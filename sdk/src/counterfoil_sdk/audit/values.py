"""Converts prompts and answers to JSON values, and commits to them with keyed hashes that do not reveal them."""

import copy
import dataclasses
import hmac
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time
from enum import Enum
from numbers import Number
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any, NamedTuple
from uuid import UUID

from counterfoil_sdk.errors import log
from counterfoil_sdk.files import create_once, private_opener, read_user_text
from counterfoil_sdk.settings import Settings

MAX_DEPTH = 100
_BASE64 = re.compile(r"[A-Za-z0-9+/=]*")
_MEDIA = re.compile(rf"data:(?:image/|audio/|video/|application/pdf)[\w.+-]*;base64,{_BASE64.pattern}")

PLAIN, SALTED = "hmac-sha256", "hmac-sha256-salted"
SALT_FORMAT = 1
_KEY_FALLBACKS = (
    "spare.key beside the spool is used instead, so back that up.",
    "The records of this process cannot be proved later. Set COUNTERFOIL_COMMITMENT_KEY.",
)


class Snapshot(NamedTuple):
    """A JSON copy of a value at one moment. Any part that could not be read is replaced by its type's name."""

    value: Any
    unreadable: bool = False
    partial: bool = False

    @property
    def encoded(self) -> str:
        return canonical(self.value)


def snapshot(value: object) -> Snapshot:
    if type(value) is str:
        return Snapshot(value)
    reader = _Reader()
    try:
        converted = reader.read(value, 0)
    except Exception:  # noqa: BLE001 - the application's objects may raise anything, and the record says so
        return Snapshot(_placeholder(value), unreadable=True)
    whole = any(missed is value for missed in reader.missed)
    return Snapshot(converted, unreadable=whole, partial=bool(reader.missed) and not whole)


class _Reader:
    def __init__(self) -> None:
        self.missed: list[object] = []
        self._open: set[int] = set()
        self._foreign: dict[int, Any] = {}

    def read(self, value: Any, depth: int) -> Any:
        if isinstance(value, Enum):
            return self.read(value.value, depth)
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes | bytearray):
            return value.decode(errors="surrogateescape")
        if isinstance(value, Number | date | time | UUID | PurePath):
            return str(value)
        if depth > MAX_DEPTH or id(value) in self._open:
            raise ValueError("the value is nested too deeply, or contains itself")
        self._open.add(id(value))
        converted = self._read_parts(value, depth + 1)
        self._open.remove(id(value))
        return converted

    def _read_parts(self, value: Any, depth: int) -> Any:
        if isinstance(value, Mapping):
            return {_key(key): self.read(item, depth) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return [self.read(item, depth) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((self.read(item, depth) for item in value), key=canonical)
        if hasattr(type(value), "model_dump"):
            return value.model_dump(mode="json", warnings=False)
        if hasattr(type(value), "tolist"):
            return self.read(value.tolist(), depth)
        if dataclasses.is_dataclass(value):
            return self.read(_attributes(value), depth)
        # Any other object may lead to the whole program, so each is read once at most.
        if id(value) not in self._foreign and (attributes := _attributes(value)):
            self._foreign[id(value)] = value
            self._open.remove(id(value))
            converted = self.read(attributes, depth)
            self._open.add(id(value))
            return converted
        self.missed.append(value)
        return _placeholder(value)


def _key(key: object) -> str:
    return key if isinstance(key, str) else canonical(key) if key is None or isinstance(key, int | float) else str(key)


def _placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"


def _attributes(value: Any) -> dict[str, Any]:
    if callable(value) or isinstance(value, Iterator | ModuleType):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def is_media(value: object) -> bool:
    """Return whether a value is an inline image, sound or document, which redaction would corrupt."""
    match value:
        case str():
            return _MEDIA.fullmatch(value) is not None
        case {"type": "base64", "data": str(data), **rest} | {"format": "wav" | "mp3", "data": str(data), **rest}:
            return rest.keys() <= {"media_type"} and _BASE64.fullmatch(data) is not None
    return False


def prompt_text(value: object) -> str:
    """Join the strings of a JSON value. Keys, roles and types come last, so that they do not split a phrase."""
    texts: list[str] = []
    labels: dict[str, None] = {}

    def gather(part: object) -> None:
        if is_media(part):
            return
        if isinstance(part, str):
            texts.append(part)
        elif isinstance(part, list):
            for item in part:
                gather(item)
        elif isinstance(part, dict):
            for key, item in part.items():
                labels[key] = None
                if key in ("role", "type") and isinstance(item, str):
                    labels[item] = None
                else:
                    gather(item)

    gather(value)
    return "\n".join([*texts, *labels])


def rewrite_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string in a value. Changed parts are copied, so the caller's objects stay intact."""
    if is_media(value) or isinstance(value, Enum):
        return value
    if isinstance(value, str):
        return value if (text := change(value)) == value else text
    if isinstance(value, bytes):
        return change(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    if isinstance(value, list | tuple | deque | set | frozenset):
        items = [rewrite_strings(item, change) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(items)
    parts = value if isinstance(value, Mapping) else _attributes(value)
    changed = {name: new for name, old in parts.items() if (new := rewrite_strings(old, change)) is not old}
    if not changed:
        return value
    if isinstance(value, Mapping):
        return {**value, **changed}
    clone = copy.copy(value)
    for name, new in changed.items():
        object.__setattr__(clone, name, new)
    return clone


def canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def commit(key: str, encoded: str, salt: str | None = None) -> str:
    """Return the keyed hash of a value's canonical JSON, in hex."""
    message = encoded if salt is None else canonical({"s": salt, "v": encoded})
    # `hmac.digest` lets another thread fork while OpenSSL holds a lock, for which the child would wait for ever.
    return hmac.new(key.encode(errors="surrogateescape"), message.encode(), "sha256").hexdigest()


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


def key_files(settings: Settings) -> tuple[Path, Path]:
    """Return the key file, and the spare one beside the spool that is used if the first is unusable."""
    return settings.commitment_key_file, settings.spool_path.with_name("spare.key")


def load_key(settings: Settings) -> tuple[str, Path | None]:
    """Return the commitment key and its file, which is created on first use. A configured key has no file.

    If no file is usable, the key is random. It is never the API key, with which the backend could test guesses.
    """
    if settings.commitment_key:
        return settings.commitment_key, None
    new_key = os.urandom(32).hex()
    for path, outcome in zip(key_files(settings), _KEY_FALLBACKS, strict=True):
        try:
            create_once(path, f"{new_key}\n".encode())
            return read_key(path), path
        except (OSError, ValueError) as error:
            log.warning("counterfoil: the key file %s cannot be read or created (%s). %s", path, error, outcome)
    return new_key, None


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
