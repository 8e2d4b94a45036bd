"""/api/api-keys."""

from typing import Annotated

from fastapi import Query, Response

from counterfoil.api.context import Json, TheDesk
from counterfoil.api.holders import holder_router
from counterfoil.services.keys import KeyService
from counterfoil.services.shapes import KeyChange, NewKey
from counterfoil.services.usage import UsageQuery, UsageService

router = holder_router("/api/api-keys", KeyService)


@router.post("")
def create_key(new: NewKey, desk: TheDesk) -> Json:
    """The reply holds the key, which is never shown again."""
    return Json(KeyService(desk).create(new))


@router.get("/{name}/usage")
def key_usage(name: str, query: Annotated[UsageQuery, Query()], desk: TheDesk) -> Json:
    return Json(UsageService(desk).of_key(name, query))


@router.patch("/{name}")
def change_key(name: str, wanted: KeyChange, desk: TheDesk) -> Json:
    return Json(KeyService(desk).update(name, wanted))


@router.post("/{name}/rotate")
def rotate_key(name: str, desk: TheDesk) -> Json:
    """Gives the key a new secret. The old one stops working."""
    return Json(KeyService(desk).rotate(name))


@router.post("/{name}/stop")
def stop_key(name: str, desk: TheDesk) -> Json:
    """Cuts its open calls, and refuses new ones until `is_active` is set again."""
    return Json(KeyService(desk).stop(name))


@router.delete("/{name}", status_code=204)
def revoke_key(name: str, desk: TheDesk) -> Response:
    KeyService(desk).revoke(name)
    return Response(status_code=204)
