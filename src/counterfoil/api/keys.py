"""/api/api-keys."""

from typing import Annotated

from fastapi import Query, Response

from counterfoil.admin.keys import KeyService
from counterfoil.admin.schemas import KeyChange, NewKey
from counterfoil.api.context import Json, TheDesk
from counterfoil.api.holders import holder_router
from counterfoil.billing.usage import UsageQuery, UsageService

router = holder_router("/api/api-keys", KeyService)


@router.post("")
def create_key(new: NewKey, context: TheDesk) -> Json:
    """The reply holds the key, which is never shown again."""
    return Json(KeyService(context).create(new))


@router.get("/{name}/usage")
def key_usage(name: str, query: Annotated[UsageQuery, Query()], context: TheDesk) -> Json:
    return Json(UsageService(context).of_key(name, query))


@router.patch("/{name}")
def change_key(name: str, wanted: KeyChange, context: TheDesk) -> Json:
    return Json(KeyService(context).update(name, wanted))


@router.post("/{name}/rotate")
def rotate_key(name: str, context: TheDesk) -> Json:
    """Gives the key a new secret. The old one stops working."""
    return Json(KeyService(context).rotate(name))


@router.post("/{name}/stop")
def stop_key(name: str, context: TheDesk) -> Json:
    """Cuts its open calls, and refuses new ones until `is_active` is set again."""
    return Json(KeyService(context).stop(name))


@router.delete("/{name}", status_code=204)
def revoke_key(name: str, context: TheDesk) -> Response:
    KeyService(context).revoke(name)
    return Response(status_code=204)
