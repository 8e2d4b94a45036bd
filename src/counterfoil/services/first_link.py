"""The way into a new install: a link that the server prints at each start, until an admin has a password."""

import secrets
import threading

from counterfoil.errors import Rejection
from counterfoil.services.desk import Desk
from counterfoil.services.logins import LoginService
from counterfoil.store.directory import Directory, Member
from counterfoil.wire.jsontext import JsonObject

_STALE = "This link has been used, or is of an earlier start. Until an admin has a password, each start prints one."


class FirstLink:
    """Its token is only ever in memory, so a restart ends it."""

    def __init__(self, desk: Desk) -> None:
        self.token = secrets.token_urlsafe(32) if _admin_to_admit(desk.read()) else None
        self._using = threading.Lock()

    def use(self, desk: Desk, given: str) -> JsonObject:
        with self._using:
            is_right = self.token and secrets.compare_digest(self.token.encode(), given.encode(errors="replace"))
            if not (is_right and (admin := _admin_to_admit(desk.read()))):
                raise Rejection(401, "invalid_link", _STALE)
            login = LoginService(desk).admit(admin)
            self.token = None
            return login


def _admin_to_admit(directory: Directory) -> Member | None:
    admins = [member for member in directory.members.values() if member.role == "admin" and member.is_active]
    return None if any(admin.password_hash for admin in admins) else next(iter(admins), None)
