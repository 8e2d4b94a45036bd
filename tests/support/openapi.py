"""Checks real responses against the OpenAPI document. A missing or undocumented field fails."""

import json
import re
from functools import cache

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from counterfoil.api.app import build_api
from counterfoil.api.openapi import build_document

_MAX_CHECKED_IN_PASSING = 50_000  # bytes; jsonschema is slow, and some tests poll large pages
_MAX_BRACKETS = 900  # some tests store bodies that are nested too deeply for `json`


def _closed(schema):
    """The published schemas allow new fields, so that adding one breaks no generated client."""
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


@cache
def strict_document():
    return json.loads(json.dumps(build_document(build_api(backend=None))), object_hook=_closed)


@cache
def _patterns():
    """In the order in which the server matches them."""
    return [
        (method.upper(), route.path_regex, route.path_format)
        for route in build_api(backend=None).routes
        if route.include_in_schema
        for method in route.methods
    ]


def check(value, schema):
    validator = Draft202012Validator(schema | {"components": strict_document()["components"]})
    if error := best_match(validator.iter_errors(value)):
        raise AssertionError(f"The OpenAPI document disagrees at {error.json_path}: {error.message[:2000]}")


def check_response(response):
    """Return the method and path of the operation that it was checked against, or None if there is none."""
    method, url = response.request.method, response.request.url
    path = next((path for each, regex, path in _patterns() if each == method and regex.match(url.path)), None)
    if path is None:
        return None
    responses = strict_document()["paths"][path][method.lower()]["responses"]
    described = responses[str(response.status_code) if response.is_success else "default"]
    if "content" not in described:
        assert response.content == b""
        return method, path
    media_type = response.headers["content-type"].partition(";")[0]
    content = described["content"][media_type]
    if media_type == "application/json":
        # A stored body may have a number that is too long for `int`.
        check(response.json(parse_int=lambda digits: int(digits[:100])), content["schema"])
    elif "x-itemSchema" in content:
        pattern = rb"^data: (.+)$" if media_type == "text/event-stream" else rb"^(.+)$"
        for item in re.findall(pattern, response.content, re.MULTILINE):
            check(json.loads(item), content["x-itemSchema"])
    return method, path


def check_in_passing(response):
    """An httpx response hook. It leaves streams, large bodies and the model routes alone."""
    is_ours = re.match(r"/(api|sandbox)/|/v1/(logs|policies|systems|stats|verify|health)", response.request.url.path)
    is_small = int(response.headers.get("content-length", 0)) in range(1, _MAX_CHECKED_IN_PASSING)
    is_json = response.headers.get("content-type") == "application/json"
    if is_ours and is_small and is_json and len(re.findall(rb"[\[{]", response.read())) < _MAX_BRACKETS:
        check_response(response)
