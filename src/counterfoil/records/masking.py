"""How a credential is shown, and which headers hold one."""

import re
from functools import lru_cache

HIDDEN = "***"

_NEVER_SHOWN = re.compile(r"cookie|passw|passphrase|proxy-authorization")
_CREDENTIAL = re.compile(r"authorization|secret|credential|signature|apikey|(?<![a-z])(?:key|token|auth|jwt)(?![a-z])")


def mask(secret: str) -> str:
    """Enough is left of a long secret to tell which one it was."""
    return HIDDEN if len(secret) <= 8 else f"{secret[:3]}{HIDDEN}{secret[-4:]}"


def mask_header(name: str, value: str) -> str:
    if not _holds_credential(name):
        return value
    # Basic authentication is a password under another name.
    return HIDDEN if _NEVER_SHOWN.search(name) or value[:6].lower() == "basic " else mask(value)


@lru_cache(1024)
def _holds_credential(header: str) -> bool:
    return bool(_NEVER_SHOWN.search(header) or _CREDENTIAL.search(header))
