"""The login cookie, and the protection against cross-site request forgery."""

import hmac

from fastapi import Request, Response

from counterfoil.access.cache import LoginPrincipal
from counterfoil.access.secrets import hash_key
from counterfoil.api.context import Backend
from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError
from counterfoil.records.record import Caller

_LOGIN_SECONDS = 12 * 3600


class Session:
    """A browser's login. Only the console accepts its cookie, so another site cannot use it to call the API."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._backend: Backend = request.app.state.backend
        # Cookies ignore ports, and two installations may share a host.
        self._cookie = f"counterfoil_{self._backend.secret.fingerprint('cookie')[:8]}"
        self.token = request.cookies.get(self._cookie, "")

    def caller(self) -> Caller | None:
        """Return the signed-in member, or None."""
        principal = self._backend.access_cache.principals.by_hash.get(hash_key(self.token))
        return principal.caller if isinstance(principal, LoginPrincipal) and principal.expires_us > now_us() else None

    async def refresh(self) -> None:
        """Reload the logins if this one is unknown. It may have just begun on another node."""
        if self.token and self.caller() is None:
            await self._backend.access_cache.wait_for_refresh()

    @property
    def form_token(self) -> str:
        return self._backend.secret.fingerprint(f"forms {self.token}")

    def check_origin(self) -> None:
        """Raise `HttpError` (403) if another site sent this request."""
        headers = self._request.headers
        if site := headers.get("sec-fetch-site"):
            is_ours = site in ("same-origin", "none")
        else:  # browsers send that header only over HTTPS and to loopback
            is_ours = "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")
            is_ours = is_ours or headers["origin"] == self._backend.public_url
        if not is_ours:
            raise HttpError(403, "foreign_form", "Another site sent you here. Do this from the console itself.")

    def check_form_token(self, given: str) -> None:
        """Raise `HttpError` (403) unless the form came from a page of this login."""
        if not hmac.compare_digest(given.encode(errors="replace"), self.form_token.encode()):
            raise HttpError(403, "stale_form", "This page is from another login. Reload it, and try again.")

    def begin(self, response: Response, token: str) -> Response:
        response.set_cookie(self._cookie, token, _LOGIN_SECONDS, secure=self._is_https, httponly=True, samesite="lax")
        return response

    def end(self, response: Response) -> Response:
        response.delete_cookie(self._cookie, secure=self._is_https, httponly=True, samesite="lax")
        return response

    @property
    def _is_https(self) -> bool:
        """Whether the browser uses HTTPS. A forged header gains only a stricter cookie."""
        request = self._request
        origin = request.headers.get("origin", "").partition(":")[0]
        public = (self._backend.public_url or "").partition(":")[0]
        return "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"), origin, public)
