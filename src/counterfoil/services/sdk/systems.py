"""The systems of a workspace, which its records name by `system_id`."""

from typing import Annotated
from uuid import uuid4

from pydantic import BaseModel, Field

from counterfoil.access.audit import Verb
from counterfoil.clock import iso, now_us
from counterfoil.errors import HttpError
from counterfoil.services.changes import differences
from counterfoil.services.desk import Desk
from counterfoil.services.sdk.names import InWorkspace
from counterfoil.services.shapes import Label
from counterfoil.store.database import Connection
from counterfoil.store.systems import System, keep_system, systems_of
from counterfoil.wire.jsontext import JsonObject

Description = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]


class NewSystem(BaseModel, extra="forbid"):
    name: Label
    description: Description = ""


class SystemChange(NewSystem):
    name: Label = ""


class SystemService:
    def __init__(self, desk: Desk, where: InWorkspace) -> None:
        self._desk = desk
        self._workspace_id = where.chosen(desk).id

    def listing(self) -> list[JsonObject]:
        with self._desk.database.read() as connection:
            return list(map(_view, systems_of(connection, self._workspace_id)))

    def one(self, system_id: str) -> JsonObject:
        with self._desk.database.read() as connection:
            return _view(self._find(connection, system_id))

    def create(self, new: NewSystem) -> JsonObject:
        system = System(str(uuid4()), self._workspace_id, new.name, new.description, now_us())
        with self._desk.locked() as connection:
            return self._keep(connection, "create", {}, system)

    def update(self, system_id: str, wanted: SystemChange) -> JsonObject:
        with self._desk.locked() as connection:
            before = self._find(connection, system_id)
            after = before._replace(**wanted.model_dump(exclude_unset=True))
            return self._keep(connection, "update", _view(before), after)

    def retire(self, system_id: str) -> JsonObject:
        with self._desk.locked() as connection:
            before = self._find(connection, system_id)
            after = before._replace(retired_us=before.retired_us or now_us())
            return self._keep(connection, "retire", _view(before), after)

    def _keep(self, connection: Connection, verb: Verb, before: JsonObject, system: System) -> JsonObject:
        others = (each for each in systems_of(connection, self._workspace_id) if each.id != system.id)
        if system.retired_us is None and any(each.name == system.name and not each.retired_us for each in others):
            raise HttpError(409, "name_taken", "A live system has that name already.", param="name")
        keep_system(connection, system)
        self._desk.audit(connection, "system", verb, system.name, changes=differences(before, _view(system), "system."))
        return _view(system)

    def _find(self, connection: Connection, system_id: str) -> System:
        for system in systems_of(connection, self._workspace_id):
            if system.id == system_id:
                return system
        raise HttpError(404, "system_not_found", "This workspace has no system with that id.")


def _view(system: System) -> JsonObject:
    times = {"created_at": iso(system.created_us), "retired_at": iso(system.retired_us)}
    return {"id": system.id, "name": system.name, "description": system.description, **times}
