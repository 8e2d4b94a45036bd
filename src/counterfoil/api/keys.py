"""/api/api-keys."""

from fastapi import APIRouter, Response
from pydantic import BaseModel

from counterfoil.api.context import Json, TheBackend
from counterfoil.api.guard import GuardedRoute
from counterfoil.services.keys import KeyService

router = APIRouter(prefix="/api/api-keys", tags=["keys"], route_class=GuardedRoute)


class NewKey(BaseModel, extra="forbid"):
    name: str
    is_admin: bool = False


@router.post("")
def create_key(new: NewKey, backend: TheBackend) -> Json:
    """The reply holds the key, which is never shown again."""
    return Json(KeyService(backend.database, backend.keyring.refresh).create(new.name, is_admin=new.is_admin))


@router.get("")
def list_keys(backend: TheBackend) -> Json:
    return Json(KeyService(backend.database, backend.keyring.refresh).list())


@router.delete("/{name}", status_code=204)
def revoke_key(name: str, backend: TheBackend) -> Response:
    KeyService(backend.database, backend.keyring.refresh).revoke(name)
    return Response(status_code=204)
