"""Which reading of a saved file, if any, a record commits to."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from counterfoil_sdk.audit.commitments import canonical, commit
from counterfoil_sdk.files import read_saved

UNKEYED = "sha256-legacy"


class Form(NamedTuple):
    name: str
    value: Any
    written: str


def forms_of(path: Path) -> list[Form]:
    """The file as it is, then without what an editor may have added, then as JSON."""
    forms: dict[str, Form] = {}
    for name, value in _readings(read_saved(path, "surrogateescape")):
        written = canonical(value)
        forms.setdefault(written, Form(name, value, written))
    return list(forms.values())


def matching(forms: list[Form], digest: object, key: str | None, salt: str | None) -> Form | None:
    """Without a key, the record is one of the plain hashes of older clients."""
    for form in forms:
        made = hashlib.sha256(form.written.encode()).hexdigest() if key is None else commit(key, form.written, salt)
        if made == str(digest).lower():
            return form
    return None


def _without_blank_end(text: str) -> str:
    line_end = text.find("\n", len(text.rstrip()))
    return text if line_end < 0 else text[: line_end + 1]


_EDITS: tuple[tuple[str, Callable[[str], str]], ...] = (
    ("without its byte order mark", lambda each: each.removeprefix("\ufeff")),
    ("with CRLF read as LF", lambda each: each.replace("\r\n", "\n")),
    ("without the blank lines at its end", _without_blank_end),
    ("without its final newline", lambda each: each[:-2] if each.endswith("\r\n") else each.removesuffix("\n")),
)


def _readings(text: str) -> Iterator[tuple[str, Any]]:
    texts: list[tuple[list[str], str]] = [([], text)]
    for name, undo in _EDITS:
        texts += [([*changes, name], new) for changes, each in texts if (new := undo(each)) != each]
    for changes, each in sorted(texts, key=lambda entry: len(entry[0])):
        yield f"the text {', '.join(changes) or 'exactly as it is'}", each
    with suppress(ValueError, RecursionError):  # then it is only text
        value = json.loads(text.removeprefix("\ufeff"))
        canonical(value)
        yield "the JSON value", value
        if isinstance(value, list) and all(isinstance(chunk, str) for chunk in value):
            yield "the JSON list of chunks, joined", "".join(value)
