"""Refuses input that a route would ignore: an unknown name, a repeated one, or a body that it does not read.

The API and the console both check every request here. What a route knows comes from its own signature.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, get_args, get_origin

from fastapi import params
from fastapi.dependencies.utils import get_flat_params
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel

from counterfoil.config.toml import suggest
from counterfoil.core.errors import HttpError

_EMPTY_BODIES = (b"", b"{}", b"null")  # some clients send one with every request
_MAX_NAME = 100


def query_parameters(route: APIRoute) -> dict[str, bool]:
    """Return the names of a route's query parameters, each with whether it may be given more than once."""
    fields = (field for field in get_flat_params(route.dependant) if not isinstance(field.field_info, params.Path))
    return {
        field.alias: get_origin(field.field_info.annotation) is list
        for field in fields
        if not isinstance(field.field_info, params.Header)
    }


def check_names(given: Iterable[tuple[str, str]], known: Mapping[str, bool], noun: str = "parameter") -> None:
    """Raise `HttpError` (422) for a name that is not in `known`, or that has several values and may have only one."""
    values: dict[str, str] = {}
    for name, value in given:
        if name not in known:
            raise _unknown(name, known, noun)
        if values.setdefault(name, value) != value and not known[name]:
            raise HttpError(422, "invalid_request", f"`{name}` is given more than once.", param=name)


def check_no_body(body: bytes, parameters: Collection[str]) -> None:
    """Raise `HttpError` (422) if a request to a route that reads no body has one."""
    if b"".join(body.split()) not in _EMPTY_BODIES:
        hint = f" Its parameters go in the URL: {', '.join(parameters)}." if parameters else ""
        raise HttpError(422, "invalid_request", f"This route takes no request body.{hint}", param="body")


def check_body_fields(error: RequestValidationError, route: APIRoute) -> None:
    """Raise `HttpError` (422) if the body has an unknown field, which is often why another is missing."""
    for problem in error.errors():
        if problem["type"] == "extra_forbidden" and problem["loc"][0] == "body" and route.body_field:
            _, *parents, name = problem["loc"]
            known = _fields_at(route.body_field.field_info.annotation, parents)
            raise _unknown(name, known, "field", "".join(f"{parent}." for parent in parents))


def _fields_at(annotation: Any, path: Sequence[str | int]) -> Collection[str]:
    """Return the fields of the model that `path` leads to, through any lists and optional values."""
    while not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        annotation = get_args(annotation)[0]
    names = [step for step in path if isinstance(step, str)]
    return _fields_at(annotation.model_fields[names[0]].annotation, names[1:]) if names else annotation.model_fields


def _unknown(name: str, known: Collection[str], noun: str, parent: str = "") -> HttpError:
    name = name[:_MAX_NAME].encode(errors="replace").decode()
    hint = suggest(name, known) if known else "This route takes none."
    return HttpError(422, "invalid_request", f"`{parent}{name}` is an unknown {noun}. {hint}", param=parent + name)
