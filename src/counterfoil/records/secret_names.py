"""Which field names and headers stand for a credential."""

import re
from enum import IntEnum
from functools import lru_cache


class Secrecy(IntEnum):
    NONE = 0
    IF_LONG = 1  # the name has innocent uses too
    CREDENTIAL = 2
    LISTED = 3  # the operator named it
    PASSWORD = 4  # no part of it is ever shown


_HINTS = ("key", "secret", "pass", "pwd", "auth", "credential", "cookie", "jwt")
_LONGEST_NAME = 128
_SEPARATORS = re.compile(r"[\W_]+")
_PASSWORD = re.compile(r"(?:password|passwd|passphrase|cookie|proxyauthorization)s?\d*$|pwd$")
_CREDENTIAL = re.compile(
    r"(?:(?:api|secret|access|private|signing|encryption|master|license|subscription|account|client)key|secret|credential)"
    r"(?:s|base|data|\d+)?$"
    r"|(?:authorization|jwt|token)$"
)
_NO_CREDENTIAL = re.compile(r"(?:eos|bos|eot|pad|unk|sep|cls|mask|stop|page|next|max|per|first|last)token$")
_PERHAPS = re.compile(r"^_?auth$|_KEY$|_PASS$")
_PASSWORD_HEADER = re.compile(r"cookie|passw|passphrase|proxy-authorization")
_CREDENTIAL_HEADER = re.compile(
    r"authorization|secret|credential|signature|apikey|(?<![a-z])(?:key|token|auth|jwt)(?![a-z])"
)


class SecretNames:
    """Case and separators do not count: `api_key`, `apiKey` and `API-KEY` are one name."""

    def __init__(self, listed: str) -> None:
        names = [name for name in listed.split(",") if _plain(name)]
        self._listed = frozenset(map(_plain, names))
        self._hints = {*_HINTS, *(hint for name in names for hint in _hints(name.strip()))}
        self._of_field = lru_cache(4096)(self._judge_field)
        self.of_header = lru_cache(1024)(self._judge_header)

    def hints_in(self, lowered: str) -> list[str]:
        """Parts of secrets' names that this text has. Most text has none, and needs no closer look."""
        hints = list(filter(lowered.__contains__, self._hints))
        return [*hints, "token"] if (count := lowered.count("token")) and count > lowered.count("tokens") else hints

    def of_field(self, name: str) -> Secrecy:
        return self._of_field(name[-_LONGEST_NAME:])

    def _judge_field(self, name: str) -> Secrecy:
        plain = _plain(name)
        if _PASSWORD.search(plain) and name not in ("pwd", "PWD", "OLDPWD"):
            return Secrecy.PASSWORD
        if plain in self._listed:
            return Secrecy.LISTED
        if _CREDENTIAL.search(plain) and not _NO_CREDENTIAL.search(plain):
            return Secrecy.CREDENTIAL
        return Secrecy.IF_LONG if _PERHAPS.search(name) else Secrecy.NONE

    def _judge_header(self, name: str) -> Secrecy:
        if _PASSWORD_HEADER.search(name):
            return Secrecy.PASSWORD
        is_listed = _plain(name) in self._listed or _plain(name.removeprefix("x-")) in self._listed
        return Secrecy.CREDENTIAL if is_listed or _CREDENTIAL_HEADER.search(name) else Secrecy.NONE


def _plain(name: str) -> str:
    return _SEPARATORS.sub("", name).casefold()


def _hints(name: str) -> list[str]:
    """Every spelling of the name has one of these."""
    if not name.isascii():
        return [name.encode().lower().decode("latin-1"), "\\u"]
    parts: list[str] = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name)
    return [max(parts, key=len).lower()]
