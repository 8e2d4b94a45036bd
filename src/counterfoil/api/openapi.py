"""Serves the OpenAPI document, as JSON and as YAML. It needs no key.

FastAPI describes the paths and parameters. This module adds authentication, errors, the request bodies that msgspec
validates, and the response that each route declares with `returns`.
"""

import json
from types import MappingProxyType

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response

from counterfoil.api.context import Json
from counterfoil.api.permissions import RULES, GuardedRoute, Rule
from counterfoil.config.runtime import LIVE_SECTIONS
from counterfoil.gateway.request_info import MAX_LABEL
from counterfoil.records.sdk import Policy, Submitted
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

# msgspec validates these bodies, so FastAPI does not know their fields.
_REQUEST_BODIES = MappingProxyType(
    {
        "POST /v1/logs/batch": list[Submitted],
        "PUT /v1/policies": Policy,
        **{f"PUT /api/config/server/{name.replace('_', '-')}": struct for name, struct in LIVE_SECTIONS.items()},
    }
)
_PYTHON_ONLY_REGEX = MappingProxyType({"(?a)": "", r"\A": "^", r"\Z": "$", r"\ud800-\udfff": ""})
_STREAMS = ("application/jsonl", "text/event-stream")

router = APIRouter(route_class=GuardedRoute, include_in_schema=False)


def returns(json_type: str | None = None, other: dict[str, str] | None = None) -> JsonObject:
    """Declare a route's successful response, as its `openapi_extra`.

    Types are written as in responses.yaml. `other` has them by media type, and for a stream gives the type of one item.
    """
    return {"x-returns": ({"application/json": json_type} if json_type else {}) | (other or {})}


@router.get("/openapi.json")
def describe_routes(request: Request) -> Json:
    return Json(build_document(request.app))


@router.get("/openapi.yaml")
def describe_routes_as_yaml(request: Request) -> Response:
    import yaml  # loaded on first use, to keep start-up fast

    return Response(yaml.safe_dump(build_document(request.app), sort_keys=False), media_type="application/yaml")


def build_document(app: FastAPI) -> JsonObject:
    """Return the OpenAPI document of the API."""
    from counterfoil.api.responses import REF, build_schemas, parse_type  # loaded on first use too

    document = jsontext.load_object(jsontext.dumps(app.openapi()))  # a copy, since FastAPI caches its own
    components = document["components"]
    components["parameters"] = {
        "CorrelationId": _header("x-correlation-id", "Your id for the run, by default a new ULID. It is echoed."),
        "IdempotencyKey": _header("Idempotency-Key", "The same request with the same key returns the same job."),
    }
    components["securitySchemes"] = {
        "Key": {"type": "http", "scheme": "bearer", "description": "An API key or login token. `x-api-key` works too."}
    }
    schemas = components["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]  # errors.py sends `Error` instead
    body_schemas, named = msgspec.json.schema_components(_REQUEST_BODIES.values(), ref_template=REF)
    schemas |= named | build_schemas()
    bodies = dict(zip(_REQUEST_BODIES, body_schemas, strict=True))

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            if route in bodies:
                operation["requestBody"] = {"required": True, **_content({"application/json": bodies[route]})}
            if (rule := RULES[route]) is not Rule.ANYONE:
                operation["security"] = [{"Key": []}]
                operation["description"] = f"{operation.get('description', '')} This needs {rule.value}.".strip()
            if path.startswith("/sandbox/"):
                operation.setdefault("parameters", []).append({"$ref": "#/components/parameters/CorrelationId"})
            responses = operation["responses"]
            responses.pop("422", None)
            if declared := operation.pop("x-returns", None):
                (success,) = responses.values()
                success |= _content({media_type: parse_type(text) for media_type, text in declared.items()})
            responses["default"] = {"description": "An error", **_content({"application/json": parse_type("Error")})}
    portable: JsonObject = json.loads(jsontext.dumps(document), object_hook=_with_portable_pattern)
    return portable


def _content(schemas: dict[str, JsonObject]) -> JsonObject:
    # OpenAPI 3.1 cannot describe the items of a stream. The extension is named after `itemSchema` in 3.2.
    content = {
        media_type: {"schema": {"type": "string"}, "x-itemSchema": schema}
        if media_type in _STREAMS
        else {"schema": schema}
        for media_type, schema in schemas.items()
    }
    return {"content": content}


def _with_portable_pattern(schema: JsonObject) -> JsonObject:
    if isinstance(schema.get("pattern"), str):
        for python, portable in _PYTHON_ONLY_REGEX.items():
            schema["pattern"] = schema["pattern"].replace(python, portable)
    return schema


def _header(name: str, description: str) -> JsonObject:
    schema = {"type": "string", "maxLength": MAX_LABEL}
    return {"name": name, "in": "header", "required": False, "description": description, "schema": schema}
