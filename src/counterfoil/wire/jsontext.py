"""JSON as clients and providers really send it.

msgspec is fast and strict. JavaScript clients cut strings inside a surrogate pair and Python servers write
`-Infinity`, and such calls must be served and recorded too, so the standard library reads what msgspec refuses.
"""

import json
import math
import re
import string
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec

JsonObject = dict[str, Any]
Members = dict[str, msgspec.Raw]
Span = tuple[int, int]
Decoded = TypeVar("Decoded")

MAX_COUNT = 2**31 - 1

_decode = msgspec.json.Decoder().decode
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode
_decode_members = msgspec.json.Decoder(Members).decode
_decode_elements = msgspec.json.Decoder(list[msgspec.Raw]).decode
_PUNCTUATION = re.compile(r"[\s:,]*")
STRING = rb'"(?:[^"\\]++|\\.)*+"'
_BEFORE_MEMBER = re.compile(rb"\s*[{,]\s*" + STRING + rb"\s*:\s*")
_BASE64 = f"{string.ascii_letters}{string.digits}+/=".encode()
_FILE_START = re.compile(rb'"(?:data:[\w/+.;=-]{0,100},)?[A-Za-z0-9+/]{1000}')
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_BEFORE_ELEMENT = re.compile(rb"\s*[\[,]\s*")


class BadJson(ValueError):
    """The message completes "The body ...", and quotes none of it."""


def _finite_float(digits: str) -> float | str:
    return number if math.isfinite(number := float(digits)) else digits


def _short_int(digits: str) -> int | str:
    return int(digits) if len(digits) < 4000 else digits


_lenient = json.JSONDecoder(parse_constant=str, parse_float=_finite_float, parse_int=_short_int)


def loads(data: bytes | msgspec.Raw) -> Any:
    """Numbers that JSON or Python cannot hold, such as NaN, come back as strings."""
    try:
        try:
            return _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _lenient.decode(bytes(data).decode("utf-8-sig", "replace"))
    except json.JSONDecodeError as error:
        raise BadJson(f"is not valid JSON ({error})") from None
    except RecursionError:
        raise BadJson("is nested too deeply") from None


def dumps(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


def as_json(value: object) -> str:
    return dumps(value).decode()


def strict(data: bytes) -> bytes:
    """The same bytes if they are valid JSON, or else the same value written again."""
    try:
        _decoded_in_place(data, _decode_raw)
    except (msgspec.DecodeError, RecursionError):
        return dumps(loads(data))
    return data


def has_non_finite(data: bytes) -> bool:
    """Whether JSON that `loads` reads holds a number such as NaN."""
    try:
        _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        try:
            json.dumps(json.loads(data.decode("utf-8-sig", "replace")), allow_nan=False)
        except ValueError:
            return True
    return False


def load_object(data: bytes) -> JsonObject:
    if not isinstance(value := loads(data), dict):
        raise BadJson("must be a JSON object")
    return value


def load_members(data: bytes) -> Members:
    """The members of an object, each checked but left undecoded."""
    try:
        return _decode_members(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {name: msgspec.Raw(dumps(value)) for name, value in load_object(data).items()}


def without(fields: JsonObject, *names: str) -> JsonObject:
    return {name: value for name, value in fields.items() if name not in names}


def member(members: Members, name: str) -> Any:
    return loads(members[name]) if name in members else None


def elements(value: msgspec.Raw) -> list[bytes]:
    """The undecoded elements of a list. Any other value is its own one element."""
    try:
        return [bytes(element) for element in _decode_elements(value)]
    except (msgspec.DecodeError, RecursionError):
        return [bytes(value)]


def is_inline_file(value: bytes) -> bool:
    """Whether it is one long string of base64, bare or as a data URL."""
    start = _FILE_START.match(value)
    return start is not None and value[start.end() :].translate(None, _BASE64) == b'"'


def add_member(data: bytes, name: str, value: object) -> bytes:
    """Appends to an object that has members already. No other byte changes."""
    end = data.rindex(b"}")
    return b"".join((memoryview(data)[:end], b",", dumps(name), b":", dumps(value), data[end:]))


def replace_member(data: bytes, name: str, value: object) -> bytes:
    """Replaces the value of a top-level member, wherever its name is repeated. No other byte changes."""
    pieces, copied = [], 0
    for found, start, end in _member_spans(data):
        if found == name:
            pieces += [data[copied:start], dumps(value)]
            copied = end
    return b"".join([*pieces, data[copied:]])


def repeats_a_name(data: bytes, members: Members) -> bool:
    """Whether the object has more members than were kept. Parsers differ on which of two counts."""
    return not _spans(data, members.values(), _BEFORE_MEMBER) and sum(1 for _ in _member_spans(data)) > len(members)


def member_spans(data: bytes, members: Members | None = None) -> list[tuple[str, Span]]:
    """Where each value of an object stands. Empty if that is unclear, as when a name is repeated."""
    if members is None:
        try:
            data, members = _decoded_in_place(data, _decode_members)
        except UnicodeDecodeError:
            return []
    return list(zip(members, _spans(data, members.values(), _BEFORE_MEMBER), strict=False))


def element_spans(data: bytes, after: int = 0) -> list[Span]:
    """Where each element of a list stands. `after` may be the end of one, up to which nothing is looked at."""
    if not after:
        return _spans(*_decoded_in_place(data, _decode_elements), _BEFORE_ELEMENT)
    return [(start + after - 2, end + after - 2) for start, end in element_spans(b"[0" + data[after:])[1:]]


def _decoded_in_place(data: bytes, decode: Callable[[bytes], Decoded]) -> tuple[bytes, Decoded]:
    """With the bytes that were decoded: `data`, or else a copy of the same length that has no surrogates."""
    try:
        return data, decode(data)
    except msgspec.DecodeError:
        data = _SURROGATE.sub(rb"\\u00", data)
        return data, decode(data)


def _spans(data: bytes, values: Iterable[msgspec.Raw], before: re.Pattern[bytes]) -> list[Span]:
    """Empty unless these values are all that `data` holds. Stepping over them is far quicker than parsing."""
    spans, position = [], 0
    for value in values:
        lead = before.match(data, position)
        if lead is None or not data.startswith(value, lead.end()):
            return []
        position = lead.end() + len(value)
        spans.append((lead.end(), position))
    return spans if len(data[position:].strip()) == 1 else []


def all_members(data: bytes, members: Members) -> Iterable[tuple[str, msgspec.Raw]]:
    """With those that a later one of the same name hides."""
    if not (members and repeats_a_name(data, members)):
        return members.items()
    return [(name, msgspec.Raw(data[start:end])) for name, start, end in _member_spans(data)]


def _member_spans(data: bytes) -> Iterator[tuple[str, int, int]]:
    """Each top-level name, with where its value starts and ends."""
    source = data.decode("latin-1")  # one character for each byte, so that offsets agree
    position = _skip_punctuation(source, source.index("{") + 1)
    while source[position] != "}":
        name, position = _lenient.raw_decode(source, position)
        start = _skip_punctuation(source, position)
        _, end = _lenient.raw_decode(source, start)
        yield name, start, end
        position = _skip_punctuation(source, end)


def _skip_punctuation(source: str, position: int) -> int:
    found = _PUNCTUATION.match(source, position)
    return found.end() if found else position


# A field may hold anything at all. These give it in the expected type, or as empty.


def as_object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int | None:
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value <= MAX_COUNT else None
