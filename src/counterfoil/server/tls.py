"""The certificate that a server shows."""

import ssl
from pathlib import Path
from typing import NoReturn

from counterfoil.errors import ConfigError


def tls_context(cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ConfigError("--tls-cert and --tls-key: give both. They may name the same file.")
    _check_pem("--tls-cert", cert, "CERTIFICATE")
    _check_pem("--tls-key", key, "PRIVATE KEY")

    def refuse_to_ask() -> NoReturn:
        raise ConfigError(f"--tls-key: {key} needs a password. Give a key that has none.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert, key, refuse_to_ask)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(f"--tls-key: {key} is not the key of the first certificate in {cert}.") from None
        raise ConfigError(f"{cert} and {key} cannot be used for TLS: {error.reason or 'one is damaged'}.") from None
    return context


def _check_pem(option: str, path: Path, label: str) -> None:
    """OpenSSL would not say which file is wrong."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{option}: {path} cannot be read: {error.strerror}") from None
    if f"{label}-----".encode() not in content:
        raise ConfigError(f"{option}: {path} holds no {label.lower()} in PEM format.")
