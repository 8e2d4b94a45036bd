"""The way into a new install: a link that a server prints at each start, until an admin has a password.

Its token derives from a stored nonce and the install's secret, so every node knows it, and the database does not.
"""

import secrets

from counterfoil.access.install_secret import InstallSecret
from counterfoil.errors import Rejection
from counterfoil.services.desk import Desk
from counterfoil.services.logins import LoginService
from counterfoil.store.directory import Directory, Member, read_directory
from counterfoil.store.settings import read_link_nonce, write_link_nonce
from counterfoil.wire.jsontext import JsonObject

_STALE = "This link has been used, or is of an earlier start. Until an admin has a password, each start prints one."


def issue_link(desk: Desk, secret: InstallSecret) -> str | None:
    """The token. A restart ends the last one, unless other nodes may have printed it too."""
    if not _admin_to_admit(desk.read()):
        return None
    with desk.locked() as connection:
        nonce = (desk.database.is_shared and read_link_nonce(connection)) or secrets.token_hex(16)
        write_link_nonce(connection, nonce)
    return _token(secret, nonce)


def use_link(desk: Desk, secret: InstallSecret, given: str) -> JsonObject:
    with desk.locked() as connection:
        nonce = read_link_nonce(connection)
        is_right = nonce and secrets.compare_digest(_token(secret, nonce).encode(), given.encode(errors="replace"))
        if not (is_right and (admin := _admin_to_admit(read_directory(connection)))):
            raise Rejection(401, "invalid_link", _STALE)
        write_link_nonce(connection, None)
    return LoginService(desk).admit(admin)


def _token(secret: InstallSecret, nonce: str) -> str:
    return secret.derive(f"first link {nonce}").hex()


def _admin_to_admit(directory: Directory) -> Member | None:
    admins = [member for member in directory.members.values() if member.role == "admin" and member.is_active]
    return None if any(admin.password_hash for admin in admins) else next(iter(admins), None)
