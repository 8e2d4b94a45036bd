"""The context in which a service runs for one caller."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from counterfoil.access import scope
from counterfoil.access.audit import AuditRecordFactory, Verb, snapshot_changes
from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError
from counterfoil.records.record import Caller
from counterfoil.store.access.directory import AccessSnapshot, read_access_snapshot
from counterfoil.store.database import Connection, Database, advance
from counterfoil.store.logs.append import append


@dataclass(frozen=True)
class ServiceContext:
    """Database access for one caller. Each change commits together with its audit row."""

    database: Database
    caller: Caller
    audit_records: AuditRecordFactory
    on_change: Callable[[], None]
    await_records: Callable[[], None]  # returns once the calls that have ended are in the database
    data_dir: Path

    def read(self) -> AccessSnapshot:
        with self.database.read() as connection:
            return read_access_snapshot(connection)

    @contextmanager
    def change(self, resource: str, verb: Verb, name: str | None) -> Iterator[tuple[Connection, AccessSnapshot]]:
        """Open a transaction that changes keys, members, workspaces or stopped runs, and audit the differences."""
        with self.locked() as connection:
            before = read_access_snapshot(connection)
            yield connection, before
            changes = list(snapshot_changes(before, read_access_snapshot(connection)))
            self.audit(connection, resource, verb, name, changes=changes)

    @contextmanager
    def locked(self) -> Iterator[Connection]:
        """Open a transaction that excludes other access changes. Its changes apply from the next call."""
        with self.database.write() as connection:
            advance(connection, "access")
            yield connection
        self.on_change()

    def audit(self, connection: Connection, resource: str, verb: Verb, name: str | None, /, **details: object) -> None:
        """Add the audit row to a transaction. It takes the request's id, so a request can have only one."""
        append(connection, [self.audit_records.succeeded(self.caller, resource, verb, name, details)])

    def audit_intent(self, resource: str, verb: Verb, name: str | None = None, /, **details: object) -> None:
        """Commit the audit row in advance, for an action that does not fit in one transaction."""
        with self.database.write() as connection:
            self.audit(connection, resource, verb, name, **details)

    def require_an_admin(self, connection: Connection) -> None:
        """Raise `HttpError`, which rolls the change back, if no admin could authenticate after it."""
        snapshot = read_access_snapshot(connection)
        with_key = {
            key.member_id
            for key in snapshot.keys.values()
            if key.is_admin and key.is_active and (key.expires_us is None or key.expires_us > now_us())
        }
        admins = (member for member in snapshot.members.values() if member.role == "admin" and member.is_active)
        if self.caller is not scope.OPERATOR and not any(each.password_hash or each.id in with_key for each in admins):
            raise HttpError(409, "last_admin", "This would leave no admin with a key or a password. Add one first.")
