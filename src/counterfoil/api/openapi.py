"""The OpenAPI document, as JSON and as YAML. It needs no key."""

from fastapi import APIRouter, FastAPI, Request, Response

from counterfoil.api.context import Json
from counterfoil.api.guard import GuardedRoute
from counterfoil.gateway.visit import MAX_LABEL
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

router = APIRouter(route_class=GuardedRoute, include_in_schema=False)


@router.get("/openapi.json")
def describe_routes(request: Request) -> Json:
    return Json(_document(request.app))


@router.get("/openapi.yaml")
def describe_routes_as_yaml(request: Request) -> Response:
    import yaml  # no other route needs it

    return Response(yaml.safe_dump(_document(request.app), sort_keys=False), media_type="application/yaml")


def _document(app: FastAPI) -> JsonObject:
    document = jsontext.load_object(jsontext.dumps(app.openapi()))  # a copy, since FastAPI keeps its own
    document["components"]["parameters"] = {
        "CorrelationId": _header("x-correlation-id", "Your id for the run. Without it a ULID is made. It is echoed."),
        "IdempotencyKey": _header("Idempotency-Key", "The same request with the same key gives the same job."),
    }
    for path, operations in document["paths"].items():
        if path.startswith("/sandbox/"):
            for operation in operations.values():
                operation.setdefault("parameters", []).append({"$ref": "#/components/parameters/CorrelationId"})
    return document


def _header(name: str, about: str) -> JsonObject:
    schema = {"type": "string", "maxLength": MAX_LABEL}
    return {"name": name, "in": "header", "required": False, "description": about, "schema": schema}
