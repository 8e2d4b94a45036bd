"""The policy that a workspace's SDKs read."""

from collections.abc import Mapping

from msgspec.structs import asdict, replace

from counterfoil.records.sdk_policy import Policy
from counterfoil.services.changes import differences
from counterfoil.services.desk import Desk
from counterfoil.services.sdk.names import InWorkspace
from counterfoil.services.settings import checked_changes
from counterfoil.store.settings import read_policy, write_policy
from counterfoil.wire.jsontext import JsonObject


class PolicyService:
    def __init__(self, desk: Desk, where: InWorkspace) -> None:
        self._desk = desk
        self._workspace = where.chosen(desk)

    def read(self) -> JsonObject:
        with self._desk.database.read() as connection:
            return asdict(read_policy(connection, self._workspace.id))

    def update(self, given: Mapping[str, object]) -> JsonObject:
        changes = checked_changes(given, Policy)
        with self._desk.locked() as connection:
            before = read_policy(connection, self._workspace.id)
            write_policy(connection, self._workspace.id, after := replace(before, **changes))
            changed = differences(asdict(before), asdict(after), "policy.")
            self._desk.audit(connection, "policy", "update", self._workspace.name, changes=changed)
        return asdict(after)
