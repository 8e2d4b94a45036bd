"""The privacy gate. Text from a client or a provider enters a record through here and nowhere else."""

from collections.abc import Iterable, Mapping
from itertools import accumulate

from counterfoil.config import LoggingSettings
from counterfoil.records.masking import mask, mask_header
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson

BODIES_DISABLED = b'{"_bodies_disabled":true}'
NOT_ASSEMBLED = b'{"streaming":true,"_assembled":false}'

MIN_SECRET = 8  # a shorter key is a placeholder, such as "ollama", and would match ordinary words
_MAX_LABEL = 256
_MAX_HEADER = 2048
_MAX_ALL_HEADERS = 16 << 10


class Gate:
    def __init__(self, settings: LoggingSettings, secrets: Iterable[str | None] = ()) -> None:
        self.settings = settings
        self._secrets = tuple(secret for secret in secrets if secret and len(secret) >= MIN_SECRET)

    def knowing(self, *secrets: str | None) -> "Gate":
        """A gate that also masks these secrets, wherever they turn up."""
        return Gate(self.settings, (*self._secrets, *secrets))

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, mask(secret))
        return text

    def label(self, text: str | None) -> str | None:
        """An id or a name, made fit for any database."""
        if not text:
            return None
        if not text.isprintable():
            text = text.encode("unicode_escape").decode()
        return self.text(text)[:_MAX_LABEL]

    def headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        masked = {name: mask_header(name, value) for name, value in headers.items()}
        text = "".join([*masked, *masked.values()])
        if len(text) <= _MAX_HEADER and self.text(text) == text:
            return masked
        pairs = [(self.text(name)[:_MAX_LABEL], self.text(value)[:_MAX_HEADER]) for name, value in masked.items()]
        sizes = accumulate(len(name) + len(value) for name, value in pairs)
        return dict(pair for pair, size in zip(pairs, sizes, strict=True) if size <= _MAX_ALL_HEADERS)

    def body(self, body: bytes | None, *, binary: bool = False) -> bytes | None:
        """The body as JSON text, or a marker that says why it is not kept. None while bodies are off."""
        if not self.settings.log_input_output:
            return None
        if not body:
            return b"null"
        if 0 < self.settings.max_logged_body_bytes < len(body):
            return b'{"_truncated":true,"size":%d}' % len(body)
        if binary or b"\0" in body:
            return b'{"$binary":true,"size":%d}' % len(body)
        try:
            text = jsontext.strict(body)
        except (BadJson, RecursionError):
            text = jsontext.dumps(body.decode(errors="replace"))
        for secret in self._secrets:
            text = text.replace(_in_json(secret), _in_json(mask(secret)))
        return text


def _in_json(text: str) -> bytes:
    return jsontext.dumps(text)[1:-1]
