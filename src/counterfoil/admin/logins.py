"""Password logins, and the setup link that a server prints at each start until an admin has a password."""

import secrets
from dataclasses import replace

from counterfoil.access.cache import login_caller
from counterfoil.access.context import ServiceContext
from counterfoil.access.install_secret import InstallSecret
from counterfoil.access.secrets import hash_key, hash_password, new_login_token, verify_password
from counterfoil.admin.schemas import Credentials, FirstPassword, PasswordChange
from counterfoil.core.clock import DAY_US, iso, now_us
from counterfoil.core.errors import HttpError, Rejection
from counterfoil.records.record import Caller
from counterfoil.store.access import directory
from counterfoil.store.access.directory import NO_KEYS
from counterfoil.store.access.settings import read_link_nonce, write_link_nonce
from counterfoil.store.database import Connection
from counterfoil.wire.jsontext import JsonObject

_LOGIN_US = DAY_US // 2
_STALE_LINK = "This link has been used, or is out of date. Until an admin has a password, each start prints one."


class LoginService:
    """Logs members in and out, and sets their passwords. A login token is sent in the same way as a key."""

    def __init__(self, context: ServiceContext) -> None:
        self._context = context

    def log_in(self, given: Credentials) -> JsonObject:
        return self.issue_token(self._verified(given.name, given.password))

    def issue_token(self, member: directory.Member) -> JsonObject:
        """Log in a member who has already been authenticated."""
        context = replace(self._context, caller=login_caller(member))
        with context.change("member", "log_in", member.name) as (connection, snapshot):
            return _open_login(connection, snapshot, member)

    def change_password(self, given: PasswordChange) -> JsonObject:
        """Set a new password, end all of the member's logins, and return a new one."""
        member = self._verified(self._context.caller.member_name, given.current_password)
        return self._set_password(member, given.new_password)

    def set_first_password(self, given: FirstPassword) -> JsonObject:
        """Set the password of the admin who logged in with the setup link."""
        member = self._context.read(NO_KEYS).members[self._context.caller.member_id or 0]
        if member.password_hash is not None:
            raise HttpError(409, "password_is_set", "You have a password already. Give it to set a new one.")
        return self._set_password(member, given.new_password)

    def _set_password(self, member: directory.Member, password: str) -> JsonObject:
        password_hash = hash_password(password)
        with self._context.change("member", "change_password", member.name) as (connection, snapshot):
            directory.end_member_logins(connection, member)
            directory.change(connection, member, password_hash=password_hash)
            return _open_login(connection, snapshot, member)

    def log_out(self, token: str) -> None:
        with self._context.change("member", "log_out", self._context.caller.member_name) as (connection, _):
            directory.end_login(connection, hash_key(token))

    def whoami(self) -> JsonObject:
        return _caller_view(self._context.caller, self._context.read(NO_KEYS))

    def _verified(self, name: str | None, password: str) -> directory.Member:
        member = next((each for each in self._context.read(NO_KEYS).members.values() if each.name == name), None)
        if not verify_password(password, member.password_hash if member else None) or member is None:
            raise _bad_login()
        return member


def _open_login(connection: Connection, snapshot: directory.AccessSnapshot, verified: directory.Member) -> JsonObject:
    # The password was checked before the access tables were locked.
    member = snapshot.members[verified.id]
    if member.password_hash != verified.password_hash or not member.is_active:
        raise _bad_login()
    token, expires_us = new_login_token(), now_us() + _LOGIN_US
    directory.add_login(connection, directory.Login(hash_key(token), member.id, expires_us))
    return {"token": token, "expires_at": iso(expires_us), **_caller_view(login_caller(member), snapshot)}


def _caller_view(caller: Caller, snapshot: directory.AccessSnapshot) -> JsonObject:
    workspace = snapshot.workspaces[caller.workspace_id].name
    return {"member": caller.member_name, "role": caller.role, "workspace": workspace, "key_name": caller.key_name}


def _bad_login() -> Rejection:
    return Rejection(401, "invalid_login", "The name or the password is wrong.")


def issue_setup_link(context: ServiceContext, secret: InstallSecret) -> str | None:
    """Return the link's token, or None if it is not needed. It replaces the last one, unless nodes share it."""
    if not _admin_without_password(context.read(NO_KEYS)):
        return None
    with context.locked() as connection:
        nonce = (context.database.is_shared and read_link_nonce(connection)) or secrets.token_hex(16)
        write_link_nonce(connection, nonce)
    return _token(secret, nonce)


def use_setup_link(context: ServiceContext, secret: InstallSecret, given: str) -> JsonObject:
    with context.locked() as connection:
        nonce = read_link_nonce(connection)
        is_right = nonce and secrets.compare_digest(_token(secret, nonce).encode(), given.encode(errors="replace"))
        if not (is_right and (admin := _admin_without_password(directory.read_access_snapshot(connection, NO_KEYS)))):
            raise Rejection(401, "invalid_link", _STALE_LINK)
        write_link_nonce(connection, None)
    return LoginService(context).issue_token(admin)


def _token(secret: InstallSecret, nonce: str) -> str:
    """Derive the token from the secret, so that every node can compute it but the database does not contain it."""
    return secret.derive(f"first link {nonce}").hex()


def _admin_without_password(snapshot: directory.AccessSnapshot) -> directory.Member | None:
    admins = [member for member in snapshot.members.values() if member.role == "admin" and member.is_active]
    return None if any(admin.password_hash for admin in admins) else next(iter(admins), None)
