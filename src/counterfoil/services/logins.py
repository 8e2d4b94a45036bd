"""Logging in with a password. The token that it gives is sent as a key is."""

from dataclasses import replace

from counterfoil.access.grants import logged_in
from counterfoil.access.secrets import hash_of, hash_password, is_password, new_login_token
from counterfoil.clock import DAY_US, iso, now_us
from counterfoil.errors import HttpError, Rejection
from counterfoil.records.record import Caller
from counterfoil.services.desk import Desk
from counterfoil.services.shapes import Credentials, FirstPassword, PasswordChange
from counterfoil.store.database import Connection
from counterfoil.store.directory import Directory, Login, Member, add_login, change, end_login, end_logins_of
from counterfoil.wire.jsontext import JsonObject

_LOGIN_US = DAY_US // 2


class LoginService:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def log_in(self, given: Credentials) -> JsonObject:
        return self.admit(self._verified(given.name, given.password))

    def admit(self, member: Member) -> JsonObject:
        """For a member who has shown who they are."""
        with replace(self._desk, caller=logged_in(member)).change("member", "log_in", member.name) as (
            connection,
            directory,
        ):
            return _open_login(connection, directory, member)

    def change_password(self, given: PasswordChange) -> JsonObject:
        """Ends every login of the member, and gives a new one."""
        member = self._verified(self._desk.caller.member_name, given.current_password)
        return self._set_password(member, given.new_password)

    def set_first_password(self, given: FirstPassword) -> JsonObject:
        """For the admin who came in by the printed link."""
        member = self._desk.read().members[self._desk.caller.member_id or 0]
        if member.password_hash is not None:
            raise HttpError(409, "password_is_set", "You have a password already. Give it to set a new one.")
        return self._set_password(member, given.new_password)

    def _set_password(self, member: Member, password: str) -> JsonObject:
        password_hash = hash_password(password)
        with self._desk.change("member", "change_password", member.name) as (connection, directory):
            end_logins_of(connection, member)
            change(connection, member, password_hash=password_hash)
            return _open_login(connection, directory, member)

    def log_out(self, token: str) -> None:
        with self._desk.change("member", "log_out", self._desk.caller.member_name) as (connection, _):
            end_login(connection, hash_of(token))

    def whoami(self) -> JsonObject:
        return _caller_view(self._desk.caller, self._desk.read())

    def _verified(self, name: str | None, password: str) -> Member:
        member = next((each for each in self._desk.read().members.values() if each.name == name), None)
        if not is_password(password, member.password_hash if member else None) or member is None:
            raise _bad_login()
        return member


def _open_login(connection: Connection, directory: Directory, verified: Member) -> JsonObject:
    # The password was checked before the directory was locked.
    member = directory.members[verified.id]
    if member.password_hash != verified.password_hash or not member.is_active:
        raise _bad_login()
    token, expires_us = new_login_token(), now_us() + _LOGIN_US
    add_login(connection, Login(hash_of(token), member.id, expires_us))
    return {"token": token, "expires_at": iso(expires_us), **_caller_view(logged_in(member), directory)}


def _caller_view(caller: Caller, directory: Directory) -> JsonObject:
    workspace = directory.workspaces[caller.workspace_id].name
    return {"member": caller.member_name, "role": caller.role, "workspace": workspace, "key_name": caller.key_name}


def _bad_login() -> Rejection:
    return Rejection(401, "invalid_login", "The name or the password is wrong.")
