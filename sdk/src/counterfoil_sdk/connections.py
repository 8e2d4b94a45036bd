"""What the SDK's two clients share of HTTP: the way to a server, and the reading of its refusals."""

import base64
import encodings.idna  # noqa: F401 - or a thread would import it, at its first look-up of a host
import http.client
import json
import ssl
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from counterfoil_sdk.errors import BackendError
from counterfoil_sdk.settings import is_loopback

MAX_RETRY_AFTER = 3600


class Endpoint:
    """A server and the key for it. A redirect is a failure, so the key goes to one address only."""

    def __init__(self, url: str, key: str) -> None:
        self.url, self._key = urlsplit(url), key

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}", "User-Agent": "counterfoil-sdk"}

    def new_connection(self, timeout: float) -> http.client.HTTPConnection:
        if self.url.scheme == "http":
            return http.client.HTTPConnection(self.url.netloc, timeout=timeout)
        if not (proxy_url := self._proxy()):
            return http.client.HTTPSConnection(self.url.netloc, timeout=timeout, context=self._tls)
        proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
        headers = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"} if proxy.username else {}
        connection = http.client.HTTPSConnection(
            proxy.hostname or "", proxy.port or 80, timeout=timeout, context=self._tls
        )
        connection.set_tunnel(self.url.netloc, headers=headers)
        return connection

    def silence(self, cause: Exception) -> BackendError:
        return BackendError(self._quote(f"no answer from {self.url.netloc}: {cause!r}"))

    def answer(self, reply: http.client.HTTPResponse, content: bytes) -> dict[str, Any]:
        """The JSON object of a 2xx reply. Anything else raises BackendError."""
        answer = _parsed(content)
        if reply.status // 100 == 2 and isinstance(answer, dict):
            return answer
        raise self.refusal(reply, content)

    def refusal(self, reply: http.client.HTTPResponse, content: bytes) -> BackendError:
        answer, wait = _parsed(content), reply.getheader("retry-after", "")
        seconds = min(float(wait), MAX_RETRY_AFTER) if wait.isdecimal() else 0
        return BackendError(self._quote(_detail(reply.status, answer, content)), reply.status, seconds, _code(answer))

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _proxy(self) -> str | None:
        direct = is_loopback(self.url.geturl()) or proxy_bypass(self.url.netloc)
        return None if direct else getproxies().get("https")

    def _quote(self, text: str) -> str:
        """The backend's words, made safe for a log and for the spool."""
        return repr(text.replace(self._key, "[key]")[:1000])[1:-1]


def _parsed(content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def _detail(status: int, answer: object, content: bytes) -> str:
    if status // 100 == 2:
        return "the reply is not a JSON object: check the backend URL"
    if status // 100 == 3:
        return "redirects are not followed: set the backend URL to the final address"
    match answer:
        case {"detail": str(text)} | {"error": {"message": str(text)}}:
            return text
    return content.decode(errors="replace")


def _code(answer: object) -> str | None:
    match answer:
        case {"error": {"code": str(code)}}:
            return code
    return None
