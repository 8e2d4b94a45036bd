"""Hides credentials in text and in JSON, and changes no other byte."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from counterfoil.records.secrets import SHAPES, VERSION, Found, SecretNames, Sensitivity, assigned_secrets
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import STRING, BadJson

HIDDEN = "***"

Edit = tuple[int, int, bytes]  # from, to, and what stands there instead

_LONG = 12
_MAX_NESTING = 3  # of JSON inside a JSON string
_HARMLESS_LINES = 1024
# Some encoders escape a slash or an equals sign.
_SHAPE_HINTS = (*(shape.start for shape in SHAPES), ":\\/", "sig\\u")
_HIDING_ESCAPE = re.compile(rb"\\[u/]")
_TOKEN = re.compile(rb"(" + STRING + rb")(\s*:)?|(-?\d[\d.eE+-]*)|([\[{])|([\]}])|\"[^\0]*")
_SCHEMA = re.compile(
    rb"\{(?:" + STRING + rb'|[^{}"]){0,200}?"(?:type"\s*:\s*(?:\[|"(?:string|number|integer|boolean|object|array)")'
    rb'|(?:anyOf|oneOf|allOf|\$ref|enum|items|properties)"\s*:)'
)
_SCRAP = re.compile(rb'("token"\s*:\s*)' + STRING + rb'|("bytes"\s*:\s*)\[[\d\s,]*\]')


def mask(secret: str) -> str:
    """Enough is left of a long secret to tell which one it was."""
    return HIDDEN if len(secret) <= 8 else f"{secret[:3]}{HIDDEN}{secret[-4:]}"


def mask_as(secrecy: Sensitivity, value: str) -> str:
    if not (secrecy and value) or (secrecy is Sensitivity.IF_LONG and len(value) < _LONG):
        return value
    # Basic authentication is a password under another name.
    return HIDDEN if secrecy is Sensitivity.PASSWORD or value[:6].lower() == "basic " else mask(value)


def mask_logprobs(reply: bytes) -> bytes:
    """Log probabilities repeat a reply token by token, where no mask would find its secrets."""
    return _SCRAP.sub(lambda found: (found[1] or found[2]) + b'"***"', reply)


class Masker:
    def __init__(self, names: SecretNames) -> None:
        self.names = names
        self._harmless: set[str] = set()

    def text(self, text: str, nesting: int = 0, shapes: Sequence[str] = _SHAPE_HINTS) -> str:
        """`shapes` are the hints of those that it may hold."""
        data = original = text.encode(errors="surrogatepass")
        lowered = _lowered(data)
        hints, shapes = self._hints_in(lowered, shapes)
        if not (hints or shapes):
            return text
        if nesting < _MAX_NESTING and data[:64].lstrip().startswith((b"{", b"[")):
            data = _edited(data, self._in_json(data, nesting + 1, shapes))
            if data is not original:
                hints, shapes = self._hints_in(lowered := _lowered(data), _SHAPE_HINTS)
        found = [*assigned_secrets(self.names, hints, data, lowered), *_shaped(shapes, data, lowered)]
        data = _edited(data, sorted((edit for each in found for edit in _hidden(data, *each)), key=_longest_first))
        return text if data is original else data.decode(errors="surrogatepass")

    def json(self, data: bytes) -> bytes:
        """`data` may be any stretch of JSON that cuts no string in two."""
        if jsontext.is_inline_file(data):
            return data
        hints, shapes = self._hints_in(_lowered(data), _SHAPE_HINTS)
        return _edited(data, self._in_json(data, 0, shapes)) if hints or shapes else data

    def leaves_alone(self, lines: Collection[str]) -> bool:
        """For short texts that keep coming back, such as the values of headers. Only new ones are looked at."""
        if new := [line for line in lines if line not in self._harmless]:
            if any(line.lstrip().startswith(("{", "[")) and self.text(line) != line for line in new):
                return False
            if self.text(joined := "\n".join(new)) != joined:
                return False
            if len(self._harmless) > _HARMLESS_LINES:
                self._harmless.clear()
            self._harmless.update(new)
        return True

    def needs_its_name(self, name: str) -> bool:
        """Whether the value of this member can be judged only where it stands."""
        return name.lower() == "value" or bool(self.names.of_field(name))

    def _hints_in(self, lowered: str, shapes: Sequence[str]) -> tuple[list[str], list[str]]:
        """Of names, and of these shapes."""
        return self.names.hints_in(lowered), [hint for hint in shapes if hint in lowered]

    def _in_json(self, data: bytes, nesting: int, shapes: Sequence[str]) -> Iterator[Edit]:
        if _HIDING_ESCAPE.search(data):  # or else a string has no hint that the whole lacks
            shapes = _SHAPE_HINTS
        has_logprobs = b'logprob"' in data
        inherited = [Sensitivity.NONE]  # by the members of each open list or object
        named = paired = Sensitivity.NONE
        name = ""
        for token in _TOKEN.finditer(data):
            quoted, is_name, number, opening, closing = token.groups()
            secrecy, named = max(named, inherited[-1]), Sensitivity.NONE
            if quoted:
                text = _unquoted(quoted)
                if is_name:
                    name = text
                    if not (has_logprobs and name == "token"):
                        named = paired if name.lower() == "value" else self.names.of_field(name)
                elif name.lower() in ("name", "key"):  # which may say what the `value` beside it is
                    paired = self.names.of_field(text)
                masked = text if is_name or VERSION.match(quoted, 1) else mask_as(secrecy, text)
                if masked is text and len(text) > 8:
                    masked = self.text(text, nesting, shapes)
                if masked != text:
                    yield token.start(), token.end(1), jsontext.dumps(masked)
            elif number and secrecy >= Sensitivity.LISTED:
                yield *token.span(), jsontext.dumps(mask_as(secrecy, number.decode()))
            elif opening:
                # A tool's schema names a password without holding one.
                inherited.append(inherited[-1] if secrecy and _SCHEMA.match(data, token.start()) else secrecy)
            elif closing and len(inherited) > 1:
                inherited.pop()
                paired = Sensitivity.NONE


def _lowered(data: bytes) -> str:
    """One character for each byte, so that offsets agree. Text is searched faster than bytes are."""
    return data.lower().decode("latin-1")


def _shaped(hints: Sequence[str], data: bytes, lowered: str) -> Iterator[Found]:
    for shape in [shape for shape in SHAPES if shape.start in hints] if hints else ():
        position = 0
        while (found := lowered.find(shape.start, position)) >= 0:
            position = found + 1
            if secret := shape.pattern.match(data, found):
                position = secret.end()
                yield *secret.span(1), Sensitivity.PASSWORD if shape.is_password else Sensitivity.CREDENTIAL


def _hidden(data: bytes, start: int, end: int, secrecy: Sensitivity) -> Iterator[Edit]:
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
