"""Hides credentials in text and in JSON, and changes no other byte."""

import re
import string
from collections.abc import Iterable, Iterator

from counterfoil.records.secret_names import Secrecy, SecretNames
from counterfoil.records.secret_shapes import SHAPES
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import STRING, BadJson

HIDDEN = "***"

Edit = tuple[int, int, bytes]  # from, to, and what stands there instead

_LONG = 12
_MAX_NESTING = 3  # of JSON inside a JSON string
# Some encoders escape a slash or an equals sign.
_SHAPE_HINTS = (*(shape.start for shape in SHAPES), ":\\/", "sig\\u")
_NAME_BYTES = (string.ascii_letters + string.digits + "_-").encode()
_TOKEN = re.compile(rb"(" + STRING + rb")(\s*:)?|(-?\d[\d.eE+-]*)|([\[{])|([\]}])|\"[^\0]*")
_SCHEMA = re.compile(
    rb'\{\s*"(?:type"\s*:\s*(?:\[|"(?:string|number|integer|boolean|object|array)")'
    rb'|(?:description|title|anyOf|oneOf|allOf|\$ref|enum|format|items|m..Length|pattern|additionalProperties)")'
)
_ASSIGNMENT = re.compile(rb"""([\w-]{1,64}+)\\{0,3}["']?\]?[ \t]{0,3}(?::=|=>|=(?!=)|:)[ \t]{0,3}""")
_VALUE = re.compile(
    rb"""\\{1,3}"([^"\\\n]*)|"((?:[^"\\\n]|\\.)*+)|'([^'\n]*)|(?:[Bb]earer |[Bb]asic |[Tt]oken )?([^\s"'`,;&\\]*)"""
)
_PLACEHOLDER = re.compile(rb"\$[{(A-Z_]|[{<]|%[s(]")
_CODE = re.compile(rb"[\w.]*[(\[]|[A-Za-z_.]*[)\]}:]*$")


def mask(secret: str) -> str:
    """Enough is left of a long secret to tell which one it was."""
    return HIDDEN if len(secret) <= 8 else f"{secret[:3]}{HIDDEN}{secret[-4:]}"


def mask_as(secrecy: Secrecy, value: str) -> str:
    if not (secrecy and value) or (secrecy is Secrecy.IF_LONG and len(value) < _LONG):
        return value
    # Basic authentication is a password under another name.
    return HIDDEN if secrecy is Secrecy.PASSWORD or value[:6].lower() == "basic " else mask(value)


class Masker:
    def __init__(self, names: SecretNames) -> None:
        self.names = names

    def text(self, text: str, nesting: int = 0) -> str:
        data = original = text.encode(errors="surrogatepass")
        if not self._may_hold_secrets(lowered := _lowered(data)):
            return text
        if nesting < _MAX_NESTING and data[:64].lstrip().startswith((b"{", b"[")):
            lowered = _lowered(data := _edited(data, self._in_json(data, nesting + 1)))
        data = _edited(data, sorted([*self._assigned(data, lowered), *_shaped(data, lowered)], key=_longest_first))
        return text if data is original else data.decode(errors="surrogatepass")

    def json(self, data: bytes) -> bytes:
        """`data` may be any stretch of JSON that cuts no string in two."""
        return _edited(data, self._in_json(data, 0)) if self._may_hold_secrets(_lowered(data)) else data

    def _may_hold_secrets(self, lowered: str) -> bool:
        return bool(self.names.hints_in(lowered)) or any(map(lowered.__contains__, _SHAPE_HINTS))

    def _in_json(self, data: bytes, nesting: int) -> Iterator[Edit]:
        has_logprobs = b'logprob"' in data
        inherited = [Secrecy.NONE]  # by the members of each open list or object
        named = Secrecy.NONE
        for token in _TOKEN.finditer(data):
            quoted, is_name, number, opening, closing = token.groups()
            secrecy, named = max(named, inherited[-1]), Secrecy.NONE
            if quoted:
                text = _unquoted(quoted)
                if is_name and not (has_logprobs and text == "token"):
                    named = self.names.of_field(text)
                masked = text if is_name else mask_as(secrecy, text)
                if masked is text and len(text) > 8:
                    masked = self.text(text, nesting)
                if masked != text:
                    yield token.start(), token.end(1), jsontext.dumps(masked)
            elif number and secrecy >= Secrecy.LISTED:
                yield *token.span(), jsontext.dumps(mask_as(secrecy, number.decode()))
            elif opening:
                # A tool's schema names a password without holding one.
                inherited.append(inherited[-1] if secrecy and _SCHEMA.match(data, token.start()) else secrecy)
            elif closing and len(inherited) > 1:
                inherited.pop()

    def _assigned(self, data: bytes, lowered: str) -> Iterator[Edit]:
        """Values that follow a secret's name, as in a shell, a URL, a header, YAML or code."""
        for hint in self.names.hints_in(lowered):
            position = 0
            while (found := lowered.find(hint, position)) >= 0:
                position = found + len(hint)
                if not (assignment := _ASSIGNMENT.match(data, found)):
                    continue
                before = data[max(found - 64, 0) : found]
                name = (before[len(before.rstrip(_NAME_BYTES)) :] + assignment[1]).decode()
                secrecy = Secrecy.IF_LONG if name == "token" else self.names.of_field(name)
                if secrecy and (value := _VALUE.match(data, assignment.end())):
                    start, position = value.span(value.lastindex or 0)
                    is_literal = value.lastindex != 4 or name.isupper() or secrecy is Secrecy.LISTED
                    is_literal = is_literal or value.start() < start or not _CODE.match(data, start, position)
                    if is_literal and not _PLACEHOLDER.match(data, start, position):
                        is_basic = value[0][:6].lower() == b"basic "
                        yield from _hidden(data, start, position, Secrecy.PASSWORD if is_basic else secrecy)


def _lowered(data: bytes) -> str:
    """One character for each byte, so that offsets agree. Text is searched faster than bytes are."""
    return data.lower().decode("latin-1")


def _shaped(data: bytes, lowered: str) -> Iterator[Edit]:
    for shape in SHAPES:
        position = 0
        while (found := lowered.find(shape.start, position)) >= 0:
            position = found + 1
            if secret := shape.pattern.match(data, found):
                position = secret.end()
                yield from _hidden(data, *secret.span(1), Secrecy.PASSWORD if shape.is_password else Secrecy.CREDENTIAL)


def _hidden(data: bytes, start: int, end: int, secrecy: Secrecy) -> Iterator[Edit]:
    secret = data[start:end].decode(errors="surrogatepass")
    if (masked := mask_as(secrecy, secret)) != secret:
        # Half an escape would break the JSON that this text may be.
        yield start, end, (HIDDEN if "\\" in secret else masked).encode(errors="surrogatepass")


def _unquoted(quoted: bytes) -> str:
    try:
        text: str = jsontext.loads(quoted)
    except BadJson:
        return ""  # text that only began like JSON, and is masked as text
    return text


def _longest_first(edit: Edit) -> tuple[int, int, int]:
    start, end, replacement = edit
    return start, -end, len(replacement)


def _edited(data: bytes, edits: Iterable[Edit]) -> bytes:
    """The same object if there are no edits. They come in order, and one may overlap the one before."""
    parts, copied = [], 0
    for start, end, replacement in edits:
        if start >= copied:
            parts += [data[copied:start], replacement]
        copied = max(copied, end)
    return b"".join([*parts, data[copied:]]) if parts else data
