"""Reads the destinations of spans from the environment."""

import logging
import math
import ssl
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from counterfoil import __version__
from counterfoil.config.checks import is_http_url, key_from
from counterfoil.core.errors import ConfigError

logger = logging.getLogger(__name__)

_OTLP = "OTEL_EXPORTER_OTLP_"
_GATHER_MS = 200
_LANGFUSE_PATH = "api/public/otel/v1/traces"
_LANGFUSE_KEYS = ("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY")


@dataclass(frozen=True)
class Destination:
    """An OTLP/HTTP endpoint. Two destinations are equal if they have the same URL and headers."""

    url: str = field(repr=False)
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    name: str = field(compare=False)  # for the server's log
    member_id: int | None = field(default=None, compare=False)  # None if the operator chose it
    timeout_seconds: float = field(default=10, compare=False)
    gather_seconds: float = field(default=_GATHER_MS / 1000, compare=False)  # the wait to fill a batch
    gzip: bool = field(default=False, compare=False)
    tls: ssl.SSLContext | None = field(default=None, compare=False)
    secret: str = field(default="", compare=False, repr=False)
    is_langfuse: bool = field(default=False, compare=False)
    sample_rate: float = field(default=1, compare=False)
    max_batch_items: float = field(default=math.inf, compare=False)
    max_batch_bytes: float = field(default=math.inf, compare=False)
    attributes: Mapping[str, str] = field(default_factory=dict, compare=False)  # added to each span

    def samples(self, trace_id: str) -> bool:
        """Decide as OpenTelemetry's ratio sampler does, so that an application and the gateway keep the same traces."""
        return self.sample_rate == 1 or int(trace_id[-16:], 16) < round(self.sample_rate * 2**64)


def langfuse_at(host: str, public_key: str, secret_key: str, name: str, member_id: int | None = None) -> Destination:
    authorization = f"Basic {_basic_credentials(public_key, secret_key)}"
    headers = (("authorization", authorization), ("x-langfuse-ingestion-version", "4"))
    url = f"{host.rstrip('/')}/{_LANGFUSE_PATH}"
    return Destination(url, headers, name, member_id, secret=secret_key, is_langfuse=True)


def platform_langfuse(env: Mapping[str, str]) -> Destination | None:
    """Read the variables of Langfuse's SDK, in its order of precedence. None means that export is off."""
    if _text(env, "LANGFUSE_TRACING_ENABLED").lower() == "false" or _is_sdk_disabled(env):
        return None
    public_key, secret_key = (key_from(env, name) for name in _LANGFUSE_KEYS)
    if not (public_key or secret_key):
        return None
    variable = "LANGFUSE_BASE_URL" if _text(env, "LANGFUSE_BASE_URL") else "LANGFUSE_HOST"
    if not (public_key and secret_key and _text(env, variable)):
        # The Langfuse SDK would fall back on a hosted service. Prompts go only to an explicit host.
        logger.warning("Nothing is sent to Langfuse: that needs LANGFUSE_BASE_URL, %s and %s.", *_LANGFUSE_KEYS)
        return None
    host, path = _url(env, variable).rstrip("/"), _text(env, "LANGFUSE_OTEL_TRACES_EXPORT_PATH") or _LANGFUSE_PATH
    compressions = ("LANGFUSE_OTEL_COMPRESSION", f"{_OTLP}TRACES_COMPRESSION", f"{_OTLP}COMPRESSION")
    compression = next((value for name in compressions if (value := _text(env, name).lower()) in ("gzip", "none")), "")
    labels = {"langfuse.environment": "LANGFUSE_TRACING_ENVIRONMENT", "langfuse.release": "LANGFUSE_RELEASE"}
    langfuse = langfuse_at(host, public_key, secret_key, variable)
    return replace(
        langfuse,
        url=f"{host}/{path.lstrip('/')}",
        timeout_seconds=_number(env, "LANGFUSE_TIMEOUT") or langfuse.timeout_seconds,
        gather_seconds=_number(env, "LANGFUSE_FLUSH_INTERVAL") or _gather_seconds(env),
        gzip=compression != "none",
        sample_rate=_langfuse_sample_rate(env),
        max_batch_items=_number(env, "LANGFUSE_FLUSH_AT") or _number(env, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE") or math.inf,
        max_batch_bytes=_number(env, "LANGFUSE_OTEL_MAX_BATCH_SIZE_BYTES") or math.inf,
        attributes={attribute: value for attribute, name in labels.items() if (value := _text(env, name))},
    )


def _langfuse_sample_rate(env: Mapping[str, str]) -> float:
    """Return the share of traces to send. OpenTelemetry's sampler applies unless Langfuse's own rate is below 1."""
    rate = _number(env, "LANGFUSE_SAMPLE_RATE", most=1)
    if rate is None or rate == 1:
        sampler = _text(env, "OTEL_TRACES_SAMPLER").lower().removeprefix("parentbased_")
        if sampler == "always_off":
            return 0
        rate = _number(env, "OTEL_TRACES_SAMPLER_ARG", most=1) if sampler == "traceidratio" else None
    return 1 if rate is None else rate


def otlp_backend(env: Mapping[str, str]) -> Destination | None:
    """Read the standard OTLP exporter variables. There is no default endpoint: None means that export is off."""
    endpoint = _variable(env, "ENDPOINT")
    is_off = _is_sdk_disabled(env) or _text(env, "OTEL_TRACES_EXPORTER").lower() == "none"
    if is_off or not _text(env, endpoint):
        return None
    if _text(env, protocol := _variable(env, "PROTOCOL")) not in ("", "http/protobuf"):
        logger.warning("Nothing is sent to %s: %s must be http/protobuf.", endpoint, protocol)
        return None
    url = _url(env, endpoint) if "TRACES" in endpoint else f"{_url(env, endpoint).rstrip('/')}/v1/traces"
    headers = tuple((name.lower(), value) for name, value in _pairs(env, _variable(env, "HEADERS")))
    gzip = _text(env, _variable(env, "COMPRESSION")).lower() == "gzip"
    timeout = _seconds(env, _variable(env, "TIMEOUT"), 10_000)
    return Destination(url, headers, endpoint, None, timeout, _gather_seconds(env), gzip, _tls(env))


def read_resource(env: Mapping[str, str]) -> dict[str, str]:
    resource = {"service.name": "counterfoil", "service.version": __version__}
    resource |= _pairs(env, "OTEL_RESOURCE_ATTRIBUTES")
    return resource | {"service.name": _text(env, "OTEL_SERVICE_NAME") or resource["service.name"]}


def secrets_in(env: Mapping[str, str]) -> Iterator[str]:
    """Yield the tracing secrets that the privacy filter must mask, even if their destination is off."""
    public_key, secret_key = (_text(env, name) for name in _LANGFUSE_KEYS)
    if secret_key:
        yield from (secret_key, _basic_credentials(public_key, secret_key))
    for variable in (f"{_OTLP}HEADERS", f"{_OTLP}TRACES_HEADERS"):
        for entry in _text(env, variable).split(","):
            name, _, value = entry.lower().partition("=")
            # Other headers name a dataset or a tenant, with a word that prompts may contain too.
            if any(word in name for word in ("auth", "key", "token", "secret")) or len(value) >= 20:
                yield from unquote(entry.partition("=")[2]).split()[-1:]


def _basic_credentials(public_key: str, secret_key: str) -> str:
    return b64encode(f"{public_key}:{secret_key}".encode(errors="replace")).decode()


def _text(env: Mapping[str, str], variable: str) -> str:
    return env.get(variable, "").strip()


def _is_sdk_disabled(env: Mapping[str, str]) -> bool:
    return _text(env, "OTEL_SDK_DISABLED").lower() == "true"


def _number(env: Mapping[str, str], variable: str, most: int = 10**12) -> float | None:
    """Return a variable's number, or None if it is not set."""
    if not (text := _text(env, variable)):
        return None
    with suppress(ValueError):
        if 0 <= (number := float(text)) <= most:
            return number
    raise ConfigError(f"{variable}: must be a number from 0 to {most:,}")


def _variable(env: Mapping[str, str], setting: str) -> str:
    """Return the variable's name. The one for traces takes precedence over the one for all signals."""
    return f"{_OTLP}TRACES_{setting}" if _text(env, f"{_OTLP}TRACES_{setting}") else f"{_OTLP}{setting}"


def _url(env: Mapping[str, str], variable: str) -> str:
    if not is_http_url(url := _text(env, variable)):
        raise ConfigError(f"{variable}: must be an http or https URL")
    return url


def _pairs(env: Mapping[str, str], variable: str) -> Iterator[tuple[str, str]]:
    for entry in filter(str.strip, _text(env, variable).split(",")):
        name, equals, value = (unquote(part).strip() for part in entry.partition("="))
        if not (name and equals and (name + value).isprintable()):
            raise ConfigError(f"{variable}: must be a list such as name=value,other=value")
        yield name, value


def _gather_seconds(env: Mapping[str, str]) -> float:
    return _seconds(env, "OTEL_BSP_SCHEDULE_DELAY", _GATHER_MS)


def _seconds(env: Mapping[str, str], variable: str, default_ms: int) -> float:
    milliseconds = _text(env, variable) or str(default_ms)
    if not (milliseconds.isdecimal() and 0 < float(milliseconds) < 1e9):
        raise ConfigError(f"{variable}: must be a number of milliseconds, such as {default_ms}")
    return int(milliseconds) / 1000


def _tls(env: Mapping[str, str]) -> ssl.SSLContext | None:
    variables = [_variable(env, setting) for setting in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")]
    authority, certificate, key = (_text(env, variable) or None for variable in variables)
    if not (authority or certificate):
        return None
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, key)
    except OSError as error:
        given = ", ".join(variable for variable in variables if _text(env, variable))
        raise ConfigError(f"{given}: cannot be loaded: {error.strerror}") from None
    return context
