"""The privacy filter. Text from a client or a provider enters a record only through here."""

import re
import threading
from collections.abc import Iterable, Mapping
from hashlib import sha256
from itertools import accumulate, chain

from msgspec import Struct
from msgspec.structs import replace

from counterfoil.config import LoggingSettings
from counterfoil.core.tags import split_tag
from counterfoil.records.blobs import Blob, BodySplitter
from counterfoil.records.masking import Masker, mask, mask_as, mask_logprobs
from counterfoil.records.secrets import SecretNames, Sensitivity
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, Members
from counterfoil.wire.registry import get_registry
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.transcript import history_bytes

NOT_ASSEMBLED = b'{"streaming":true,"_assembled":false}'
# For unmasked recordings: everything is kept byte for byte, except the credentials that the gateway has seen.
EXACT = LoggingSettings(log_input_output=True, log_raw_stream=True, max_logged_body_bytes=0, mask_sensitive_data=False)

MIN_SECRET = 8  # a shorter key is a placeholder, such as "ollama", and would match ordinary words
_OWN_SECRET = re.compile(r"[0-9a-f]{64,}")  # the end of our own keys and tokens, whatever their prefix
_FETCHED_KEYS_KEPT = 4
_MAX_LABEL = 256
_MAX_HEADER = 2048
_MAX_ALL_HEADERS = 16 << 10
# Masked even with masking off, like the headers for keys, since a reader of the log could authenticate with them.
_ALWAYS_MASKED = ("cookie", "set-cookie", "proxy-authorization", "x-amz-security-token")

Secrets = tuple[tuple[str, bytes], ...]  # each with its spelling in a JSON string


class PrivacyFilter(Struct, frozen=True, eq=False):
    """Masks and limits labels, headers and bodies according to the logging settings."""

    settings: LoggingSettings
    _masker: Masker
    _splitter: BodySplitter
    _secrets: Secrets
    _callers_secrets: Secrets = ()  # which the splitter, shared by all callers, does not know

    @classmethod
    def create(cls, settings: LoggingSettings, secrets: Iterable[str | None] = ()) -> "PrivacyFilter":
        """Build a filter. The given secrets are masked wherever they occur, whatever the settings."""
        masker = Masker(SecretNames(settings.sensitive_keys))
        known = tuple(sorted(_to_mask(secrets), key=lambda each: -len(each[0])))  # one may hold another
        if settings.mask_sensitive_data:
            splitter = BodySplitter(lambda json: masker.json(_without(known, json)), masker.needs_its_name)
        else:
            splitter = BodySplitter(lambda json: _without(known, json), lambda _: False)
        return cls(settings, masker, splitter, known)

    def clear_caches(self) -> None:
        self._masker.clear_cache()
        self._splitter.clear_caches()

    def without_secrets(self, json: bytes) -> bytes:
        """Mask only the known secrets in this JSON."""
        return _without(self._secrets + self._callers_secrets, json)

    def json(self, json: bytes) -> bytes:
        """Mask a JSON text of any size. What has not changed since an earlier one costs little."""
        try:
            return self._split(jsontext.strict(json)).assemble()
        except (BadJson, RecursionError):
            return self.file_part(json, is_json=True)

    def file_part(self, lines: bytes, *, is_json: bool) -> bytes:
        """Mask some whole lines of a text file or a JSON file, and change no other byte."""
        if not is_json:
            return self._mask_text(lines.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        lines = self.without_secrets(lines)
        return self._masker.json(lines) if self.settings.mask_sensitive_data else lines

    def with_secrets(self, *secrets: str | None) -> "PrivacyFilter":
        """Return a filter that also masks a caller's own secrets."""
        return PrivacyFilter(self.settings, self._masker, self._splitter, self._secrets, _to_mask(secrets))

    def text(self, text: str) -> str:
        """Mask an id, a name, a path or a message that quotes one."""
        text = self._without_known(text)
        return self._masker.label(text) if self.settings.mask_sensitive_data else text

    def label(self, text: str | None) -> str | None:
        """Make an id or a name safe to store: printable, masked and short. Return None if it is empty."""
        if not text:
            return None
        if not text.isprintable():
            text = text.encode("unicode_escape").decode()
        return self.text(text)[:_MAX_LABEL]

    def tags(self, tags: Iterable[str]) -> tuple[str, ...]:
        """Make a call's tags safe to store. A value is masked by its name too, like a field's."""
        return tuple(dict.fromkeys(self.label(self._mask_by_name(tag)) or "" for tag in tags))

    def _mask_by_name(self, tag: str) -> str:
        name, value = split_tag(tag)
        if value and self.settings.mask_sensitive_data and (sensitivity := self._masker.names.of_field(name)):
            return tag.removesuffix(value) + mask_as(sensitivity, value)
        return tag

    def audit_label(self, text: str) -> str:
        """Make a label for the audit log. That is kept for ever, so it is masked whatever the settings."""
        return self.label(_OWN_SECRET.sub(lambda found: mask(found[0]), self._mask_prose(text))) or ""

    def headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        masks = self.settings.mask_sensitive_data
        rate_header = self._masker.names.of_header if masks else self._rate_header_unmasked
        masked = {
            name: mask_as(sensitivity, value) if (sensitivity := rate_header(name)) else value
            for name, value in headers.items()
        }
        whole = "".join(masked) + "\n".join(masked.values())
        is_plain = len(whole) <= _MAX_HEADER and self._without_known(whole) == whole
        if is_plain and (not masks or self._masker.leaves_alone([*masked, *masked.values()])):
            return masked
        pairs = [(self.text(name)[:_MAX_LABEL], self._mask_text(value)[:_MAX_HEADER]) for name, value in masked.items()]
        sizes = accumulate(len(name) + len(value) for name, value in pairs)
        return dict(pair for pair, size in zip(pairs, sizes, strict=True) if size <= _MAX_ALL_HEADERS)

    def body(self, body: bytes, members: Members | None = None, *, binary: bool = False) -> Blob | None:
        """Return the body as masked JSON, a marker that says why it is not kept, or None if it is empty."""
        if not body:
            return None
        if binary or 0 in body:
            return Blob.of(b'{"$binary":true,"size":%d}' % len(body))
        if (marker := self.truncated(len(body))) and not self._is_mostly_history(body, members):
            return marker
        try:
            if members and (blob := self._splitter.split_parsed(_without(self._callers_secrets, body), members)):
                return blob
            return self._split(jsontext.strict(body))
        except (BadJson, RecursionError):
            return self.body_as_text(body)

    def request(self, request: ModelRequest) -> Blob | None:
        request = request.for_record()
        # A replay must tell one form from another.
        if request.boundary and replace(self.settings, mask_sensitive_data=False, sensitive_keys="") == EXACT:
            digest = sha256(request.body.replace(request.boundary, b"")).hexdigest().encode()
            return Blob.of(b'{"$binary":true,"sha256":"%s"}' % digest)
        return self.body(request.body, request.members, binary=bool(request.boundary))

    def response(self, body: bytes) -> Blob | None:
        blob = self.body(body)
        has_logprobs = body.find(b'"logprob"') >= 0 or body.find(b'"logProbability"') >= 0
        if blob and has_logprobs and not self.truncated(len(body)) and blob.assemble() != body:
            return self.body(mask_logprobs(body))
        return blob

    def masking_work(self, body: bytes, members: Members) -> int:
        """Estimate the work of masking a body, in bytes. Copying a byte costs about a fiftieth of masking one."""
        return len(body) - self._splitter.known_bytes(members) + len(body) // 50

    def body_as_text(self, body: bytes) -> Blob:
        return self._split(jsontext.dumps(body.decode(errors="replace")))

    def truncated(self, size: int) -> Blob | None:
        """Return the marker for a body of this size, or None if the size is within the limit."""
        if 0 < self.settings.body_limit < size:
            return Blob.of(b'{"_truncated":true,"size":%d}' % size)
        return None

    def would_mask(self, json: bytes) -> bool:
        return self._split(json).assemble() != json

    def _is_mostly_history(self, body: bytes, members: Members | None) -> bool:
        """Tell whether the default limit applies, and what a request adds to its conversation is within it."""
        if self.settings.max_logged_body_bytes is not None or not members:
            return False
        return len(body) - history_bytes(members) <= self.settings.body_limit

    def _split(self, json: bytes) -> Blob:
        return self._splitter.split(_without(self._callers_secrets, json))

    def _mask_text(self, text: str) -> str:
        return self._mask_prose(text) if self.settings.mask_sensitive_data else self._without_known(text)

    def _mask_prose(self, text: str) -> str:
        return self._masker.label(self._masker.text(self._without_known(text)))

    def _without_known(self, text: str) -> str:
        for secret, _ in self._secrets + self._callers_secrets:
            if secret in text:
                text = text.replace(secret, mask(secret))
        return text

    def _rate_header_unmasked(self, header: str) -> Sensitivity:
        is_credential = header in _ALWAYS_MASKED or header in get_registry().key_headers
        return self._masker.names.of_header(header) if is_credential else Sensitivity.NONE


class LivePrivacyFilter:
    """Keeps `current`, a privacy filter, up to date as settings and provider keys change."""

    def __init__(self, settings: LoggingSettings, secrets: Iterable[str | None]) -> None:
        self._permanent = tuple(secrets)
        self._fetched: dict[str, tuple[str, ...]] = {}
        self._lock = threading.Lock()
        self.current = PrivacyFilter.create(settings, self._permanent)

    def apply_settings(self, settings: LoggingSettings) -> None:
        with self._lock:
            if settings != self.current.settings:
                self._rebuild(settings)

    def add_secrets(self, secrets: Iterable[str | None]) -> None:
        """Mask these secrets from now on. None is dropped, since a key still works after the config stops naming it."""
        with self._lock:
            if added := [secret for secret in dict.fromkeys(secrets) if secret not in self._permanent]:
                self._permanent += tuple(added)
                self._rebuild(self.current.settings)

    def add_fetched_key(self, provider: str, key: str) -> None:
        """Mask a key from a key command. New ones keep coming, so only each provider's latest few are remembered."""
        with self._lock:
            if key not in (earlier := self._fetched.get(provider, ())):
                self._fetched[provider] = (key, *earlier)[:_FETCHED_KEYS_KEPT]
                self._rebuild(self.current.settings)

    def forget_content(self) -> None:
        """Drop the recent bodies and labels that masking remembers."""
        with self._lock:
            self.current.clear_caches()

    def _rebuild(self, settings: LoggingSettings) -> None:
        self.current = PrivacyFilter.create(settings, chain(self._permanent, *self._fetched.values()))


def recording_settings(sensitive_keys: str = "", *, masks: bool = True) -> LoggingSettings:
    """Return the settings that keep every call whole, with or without masking."""
    return replace(EXACT, mask_sensitive_data=True, sensitive_keys=sensitive_keys) if masks else EXACT


def looks_like_real_key(key: str) -> bool:
    """Return False for a placeholder such as "not-needed", whose masking would change the words of a response."""
    return len(key) >= MIN_SECRET and (len(key) >= 16 or key.startswith("sk-") or any(map(str.isdigit, key)))


def _to_mask(secrets: Iterable[str | None]) -> Secrets:
    return tuple([(secret, _in_json(secret)) for secret in secrets if secret and len(secret) >= MIN_SECRET])


def _without(secrets: Secrets, json: bytes) -> bytes:
    for secret, spelled in secrets:
        if json.find(spelled) >= 0:
            json = json.replace(spelled, _in_json(mask(secret)))
    return json


def _in_json(text: str) -> bytes:
    return jsontext.dumps(text)[1:-1]
