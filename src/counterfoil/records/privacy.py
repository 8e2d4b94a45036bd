"""The privacy gate. Text from a client or a provider enters a record through here and nowhere else."""

import re
import threading
from collections.abc import Iterable, Mapping
from hashlib import sha256
from itertools import accumulate, chain

from msgspec import Struct

from counterfoil.config import LoggingSettings
from counterfoil.records.blobs import Blob, BodySplitter
from counterfoil.records.masking import Masker, mask, mask_as, mask_logprobs
from counterfoil.records.secrets import SecretNames, Sensitivity
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, Members
from counterfoil.wire.request import ModelRequest

NOT_ASSEMBLED = b'{"streaming":true,"_assembled":false}'
# For one run: all of it is kept, byte for byte but for the credentials that the gateway has seen.
EXACT = LoggingSettings(log_input_output=True, log_raw_stream=True, max_logged_body_bytes=0, mask_sensitive_data=False)

MIN_SECRET = 8  # a shorter key is a placeholder, such as "ollama", and would match ordinary words
_OWN_SECRET = re.compile(r"[0-9a-f]{64,}")  # what our keys and tokens end in, whatever stands before it
_FETCHED_KEYS_KEPT = 4
_MAX_LABEL = 256
_MAX_HEADER = 2048
_MAX_ALL_HEADERS = 16 << 10
# With masking off too: these would let a reader of the log in.
_ALWAYS_MASKED = ("authorization", "x-api-key", "x-counterfoil-key", "cookie", "set-cookie", "proxy-authorization")


class PrivacyFilter(Struct, frozen=True, eq=False):
    settings: LoggingSettings
    _masker: Masker
    _splitter: BodySplitter
    _secrets: tuple[str, ...]
    _callers_secrets: tuple[str, ...] = ()  # which the splitter, shared by all callers, does not know

    @classmethod
    def create(cls, settings: LoggingSettings, secrets: Iterable[str | None] = ()) -> "PrivacyFilter":
        """These secrets are masked wherever they turn up, whatever the settings."""
        masker = Masker(SecretNames(settings.sensitive_keys))
        known = tuple(sorted(_long_enough(secrets), key=len, reverse=True))  # one may hold another
        if settings.mask_sensitive_data:
            splitter = BodySplitter(lambda json: masker.json(_without(known, json)), masker.needs_its_name)
        else:
            splitter = BodySplitter(lambda json: _without(known, json), lambda _: False)
        return cls(settings, masker, splitter, known)

    def without_secrets(self, json: bytes) -> bytes:
        """Masks only the secrets that it knows."""
        return _without(self._secrets + self._callers_secrets, json)

    def with_secrets(self, *secrets: str | None) -> "PrivacyFilter":
        """A gate that also masks a caller's own secrets."""
        return PrivacyFilter(self.settings, self._masker, self._splitter, self._secrets, _long_enough(secrets))

    def text(self, text: str) -> str:
        for secret in self._secrets + self._callers_secrets:
            if secret in text:
                text = text.replace(secret, mask(secret))
        return text

    def label(self, text: str | None) -> str | None:
        """An id or a name, made fit for any database."""
        if not text:
            return None
        if not text.isprintable():
            text = text.encode("unicode_escape").decode()
        return self.text(text)[:_MAX_LABEL]

    def audit_label(self, text: str) -> str:
        """A label for the audit log, which is kept for good. So it is masked whatever the settings."""
        return self.label(_OWN_SECRET.sub(lambda found: mask(found[0]), self._masker.text(self.text(text)))) or ""

    def headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        masks = self.settings.mask_sensitive_data
        secrecy_of = self._masker.names.of_header if masks else self._secrecy_unmasked
        masked = {
            name: mask_as(secrecy, value) if (secrecy := secrecy_of(name)) else value for name, value in headers.items()
        }
        whole = "".join(masked) + "\n".join(masked.values())
        is_plain = len(whole) <= _MAX_HEADER and self.text(whole) == whole
        if is_plain and (not masks or self._masker.leaves_alone(masked.values())):
            return masked
        pairs = [(self.text(name)[:_MAX_LABEL], self._prose(value)[:_MAX_HEADER]) for name, value in masked.items()]
        sizes = accumulate(len(name) + len(value) for name, value in pairs)
        return dict(pair for pair, size in zip(pairs, sizes, strict=True) if size <= _MAX_ALL_HEADERS)

    def body(self, body: bytes, members: Members | None = None, *, binary: bool = False) -> Blob | None:
        """The body as masked JSON, or a marker that says why it is not kept. A large one takes a while."""
        if not body:
            return None
        if binary or 0 in body:
            return Blob.of(b'{"$binary":true,"size":%d}' % len(body))
        if marker := self.truncated(len(body)):
            return marker
        try:
            if members and (piece := self._splitter.split_parsed(_without(self._callers_secrets, body), members)):
                return piece
            return self._split(jsontext.strict(body))
        except (BadJson, RecursionError):
            return self.body_as_text(body)

    def request(self, request: ModelRequest) -> Blob | None:
        if request.boundary and self.settings == EXACT:  # a replay must tell one form from another
            digest = sha256(request.body.replace(request.boundary, b"")).hexdigest().encode()
            return Blob.of(b'{"$binary":true,"sha256":"%s"}' % digest)
        return self.body(request.body, request.members, binary=bool(request.boundary))

    def response(self, body: bytes) -> Blob | None:
        piece = self.body(body)
        if piece and b'"logprob"' in body and not self.truncated(len(body)) and piece.assemble() != body:
            return self.body(mask_logprobs(body))
        return piece

    def masking_work(self, body: bytes, members: Members) -> int:
        """In bytes to mask. Copying one costs about a fiftieth of that."""
        return len(body) - self._splitter.known_bytes(members) + len(body) // 50

    def body_as_text(self, body: bytes) -> Blob:
        return self._split(jsontext.dumps(body.decode(errors="replace")))

    def truncated(self, size: int) -> Blob | None:
        """The marker for a body of this size, if that is over the cap."""
        if 0 < self.settings.max_logged_body_bytes < size:
            return Blob.of(b'{"_truncated":true,"size":%d}' % size)
        return None

    def would_mask(self, json: bytes) -> bool:
        return self._split(json).assemble() != json

    def _split(self, json: bytes) -> Blob:
        return self._splitter.split(_without(self._callers_secrets, json))

    def _prose(self, text: str) -> str:
        return self._masker.text(self.text(text)) if self.settings.mask_sensitive_data else self.text(text)

    def _secrecy_unmasked(self, header: str) -> Sensitivity:
        return self._masker.names.of_header(header) if header in _ALWAYS_MASKED else Sensitivity.NONE


class LivePrivacyFilter:
    """The gate under the settings of the moment."""

    def __init__(self, settings: LoggingSettings, secrets: Iterable[str | None]) -> None:
        self._lasting = tuple(secrets)
        self._fetched: dict[str, tuple[str, ...]] = {}
        self._changing = threading.Lock()
        self.current = PrivacyFilter.create(settings, self._lasting)

    def apply_settings(self, settings: LoggingSettings) -> None:
        with self._changing:
            if settings != self.current.settings:
                self._rebuild(settings)

    def add_secrets(self, secrets: Iterable[str | None]) -> None:
        """For good: a key that the config file no longer names still works. The environment holds only so many."""
        with self._changing:
            if added := [secret for secret in dict.fromkeys(secrets) if secret not in self._lasting]:
                self._lasting += tuple(added)
                self._rebuild(self.current.settings)

    def add_fetched_key(self, provider: str, key: str) -> None:
        """These never stop coming, so only each provider's latest are kept."""
        with self._changing:
            if key not in (earlier := self._fetched.get(provider, ())):
                self._fetched[provider] = (key, *earlier)[:_FETCHED_KEYS_KEPT]
                self._rebuild(self.current.settings)

    def _rebuild(self, settings: LoggingSettings) -> None:
        self.current = PrivacyFilter.create(settings, chain(self._lasting, *self._fetched.values()))


def looks_like_real_key(key: str) -> bool:
    """Not a placeholder such as "anything" or "not-needed", whose masking would change the words of a reply."""
    return len(key) >= MIN_SECRET and (len(key) >= 16 or key.startswith("sk-") or any(map(str.isdigit, key)))


def _long_enough(secrets: Iterable[str | None]) -> tuple[str, ...]:
    return tuple([secret for secret in secrets if secret and len(secret) >= MIN_SECRET])


def _without(secrets: Iterable[str], json: bytes) -> bytes:
    for secret in secrets:
        if json.find(spelled := _in_json(secret)) >= 0:
            json = json.replace(spelled, _in_json(mask(secret)))
    return json


def _in_json(text: str) -> bytes:
    return jsontext.dumps(text)[1:-1]
