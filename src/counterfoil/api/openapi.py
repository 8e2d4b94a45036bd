"""The OpenAPI document, as JSON and as YAML. It needs no key."""

import json
from types import MappingProxyType

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response

from counterfoil.api.context import Json
from counterfoil.api.permissions import RULES, GuardedRoute, Rule
from counterfoil.config.runtime import LIVE_SECTIONS
from counterfoil.gateway.visit import MAX_LABEL
from counterfoil.records.sdk_batch import Submitted
from counterfoil.records.sdk_policy import Policy
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

# msgspec checks these bodies, so FastAPI does not know their fields.
_BODIES = MappingProxyType(
    {
        "POST /v1/logs/batch": list[Submitted],
        "PUT /v1/policies": Policy,
        **{f"PUT /api/config/server/{name.replace('_', '-')}": shape for name, shape in LIVE_SECTIONS.items()},
    }
)
_ONLY_IN_PYTHON = MappingProxyType({"(?a)": "", r"\A": "^", r"\Z": "$", r"\ud800-\udfff": ""})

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
    components = document["components"]
    components["parameters"] = {
        "CorrelationId": _header("x-correlation-id", "Your id for the run. Without it a ULID is made. It is echoed."),
        "IdempotencyKey": _header("Idempotency-Key", "The same request with the same key gives the same job."),
    }
    components["securitySchemes"] = {"Key": {"type": "http", "scheme": "bearer", "description": "Or as `x-api-key`."}}
    bodies = _add_schemas(components["schemas"])
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            if route in bodies:
                operation["requestBody"] = {"required": True, **_json(bodies[route])}
            if RULES[route] is not Rule.ANYONE:
                operation["security"] = [{"Key": []}]
                operation["description"] = (
                    f"{operation.get('description', '')} This needs {RULES[route].value}.".strip()
                )
            if path.startswith("/sandbox/"):
                operation.setdefault("parameters", []).append({"$ref": "#/components/parameters/CorrelationId"})
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error"} | _json(
                {"$ref": "#/components/schemas/Error"}
            )
    return document


def _add_schemas(schemas: JsonObject) -> dict[str, JsonObject]:
    """Gives the schema of each of `_BODIES`."""
    del schemas["HTTPValidationError"], schemas["ValidationError"]  # api/errors.py answers in their place
    fields = {name: {"type": "string"} for name in ("type", "message", "code", "error_id")}
    error = {"type": "object", "properties": fields | {"param": {"type": ["string", "null"]}}}
    schemas["Error"] = {"type": "object", "properties": {"error": error}, "required": ["error"]}
    bodies, named = msgspec.json.schema_components(_BODIES.values(), ref_template="#/components/schemas/{name}")
    schemas |= json.loads(jsontext.dumps(named), object_hook=_with_portable_pattern)
    return dict(zip(_BODIES, bodies, strict=True))


def _with_portable_pattern(schema: JsonObject) -> JsonObject:
    if "pattern" in schema:
        for ours, theirs in _ONLY_IN_PYTHON.items():
            schema["pattern"] = schema["pattern"].replace(ours, theirs)
    return schema


def _json(schema: JsonObject) -> JsonObject:
    return {"content": {"application/json": {"schema": schema}}}


def _header(name: str, about: str) -> JsonObject:
    schema = {"type": "string", "maxLength": MAX_LABEL}
    return {"name": name, "in": "header", "required": False, "description": about, "schema": schema}
