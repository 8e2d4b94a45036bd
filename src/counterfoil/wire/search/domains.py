"""Which pages a request wants among its results."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Site(NamedTuple):
    """A domain with its subdomains, or one path on them. `*` in the path stands for anything."""

    host: str
    path: str

    @classmethod
    def named(cls, entry: str) -> "Site":
        host, _, path = entry.strip().split("://", 1)[-1].partition("/")
        return cls(_plain(host.partition(":")[0].removeprefix("*.")), unquote(f"/{path}").rstrip("/"))

    def holds(self, host: str, path: str) -> bool:
        return f".{host}".endswith(f".{self.host}") and fnmatchcase(f"{path}/", self.path.replace("[", "[[]") + "/*")


class Domains(NamedTuple):
    allowed: Sequence[Site] = ()  # with none, all are
    blocked: Sequence[Site] = ()

    def admit(self, url: str) -> bool:
        """Only a web address passes, and only one whose host every parser would agree on."""
        try:
            parts = urlsplit(url)
        except ValueError:
            return False
        if parts.scheme not in ("http", "https") or not parts.hostname or set(parts.netloc) & set("\\@% "):
            return False
        page = _plain(parts.hostname), unquote(parts.path)
        if any(site.holds(*page) for site in self.blocked):
            return False
        return not self.allowed or any(site.holds(*page) for site in self.allowed)


def _plain(host: str) -> str:
    host = host.strip(".").lower()
    with suppress(UnicodeError):  # it is no name that DNS could hold, and is compared as it stands
        return host.encode("idna").decode()
    return host
