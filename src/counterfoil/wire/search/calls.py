"""A request's search tool and each call of it: the options, the query, the outcome and the text for the model.

The three protocols name the options in much the same way.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import count
from types import MappingProxyType
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from counterfoil.core.errors import HttpError
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject, as_count, as_json, as_object, as_text

FUNCTION = "web_search"
_MAX_SITES = 500
_MAX_SITE_LENGTH = 255

MAX_QUERY = 1000  # characters

# These are Anthropic's error codes, the only ones that a client is ever shown.
SearchError = Literal["invalid_tool_input", "query_too_long", "max_uses_exceeded", "too_many_requests", "unavailable"]

NOT_RUN = "This call was not run, because it came together with a web search. Make it again if you still need it."
NOT_KEPT = "The results of this search were not kept. Search again if you need them."
_EXPLANATIONS = MappingProxyType(
    {
        "invalid_tool_input": "`query` must be a string that is not empty.",
        "query_too_long": f"`query` may be up to {MAX_QUERY} characters.",
        "max_uses_exceeded": "No searches are left for this request. Go on with what you have.",
        "too_many_requests": "The search engine is refusing searches for now, as there were too many.",
    }
)


class Site(NamedTuple):
    """A domain with its subdomains, or one path on them. `*` in the path matches anything."""

    host: str
    path: str

    @classmethod
    def named(cls, entry: str) -> "Site":
        host, _, path = entry.strip().split("://", 1)[-1].partition("/")
        return cls(_normalize_host(host.partition(":")[0].removeprefix("*.")), unquote(f"/{path}").rstrip("/"))

    def matches(self, host: str, path: str) -> bool:
        return f".{host}".endswith(f".{self.host}") and fnmatchcase(f"{path}/", self.path.replace("[", "[[]") + "/*")


class Domains(NamedTuple):
    """The sites that results may and may not come from."""

    allowed: Sequence[Site] = ()  # if empty, every site is allowed
    blocked: Sequence[Site] = ()

    def allows(self, url: str) -> bool:
        """Return whether a URL may be a result. It must be HTTP or HTTPS, with a host that all parsers agree on."""
        try:
            parts = urlsplit(url)
        except ValueError:
            return False
        if parts.scheme not in ("http", "https") or not parts.hostname or set(parts.netloc) & set("\\@% "):
            return False
        page = _normalize_host(parts.hostname), unquote(parts.path)
        if any(site.matches(*page) for site in self.blocked):
            return False
        return not self.allowed or any(site.matches(*page) for site in self.allowed)


def _normalize_host(host: str) -> str:
    host = host.strip(".").lower()
    with suppress(UnicodeError):  # it is not a valid DNS name, and is compared as it is
        return host.encode("idna").decode()
    return host


class SearchOptions(NamedTuple):
    """The limits and the location that a request sets for its searches."""

    max_uses: int | None
    domains: Domains
    location: str

    @classmethod
    def parse(cls, tool: JsonObject) -> "SearchOptions":
        """Read a search tool's options. Raise `HttpError` if one is invalid."""
        options = tool | as_object(tool.get("filters"))
        most = as_count(options.get("max_uses"))
        if most is None and options.get("max_uses") is not None:
            raise _invalid("max_uses", "a whole number, 0 or more")
        position = as_object(options.get("user_location"))
        position = as_object(position.get("approximate")) or position
        location = ", ".join(filter(None, (as_text(position.get(name)) for name in ("city", "region", "country"))))
        return cls(most, Domains(_sites(options, "allowed_domains"), _sites(options, "blocked_domains")), location)

    def function(self, name: str, schema_field: str = "parameters") -> JsonObject:
        """Return the definition of the function that replaces the search tool."""
        description = "Searches the web. Gives the title, URL and an extract of each page found. Cite the URLs you use."
        if self.location:
            description += f" The user is in or near {self.location}."
        query = {"type": "string", "description": "What to type into a search engine."}
        schema = {"type": "object", "properties": {"query": query}, "required": ["query"]}
        return {"name": name, "description": description, schema_field: schema}


def is_search_tool(tool: object) -> bool:
    """Return whether a tool is a web search of any version, such as `web_search_20250305`."""
    return as_text(as_object(tool).get("type")).startswith(FUNCTION)


def free_name(taken: Collection[str]) -> str:
    """Return an unused name for the search function, since a client may have its own `web_search`."""
    names = (f"{FUNCTION}_{number}" if number > 1 else FUNCTION for number in count(1))
    return next(name for name in names if name not in taken)


def unsupported(param: str, what: str) -> HttpError:
    message = f"The gateway runs web searches for this provider, and cannot do so {what}."
    return HttpError(400, "web_search_unsupported", message, param=param)


def _sites(options: JsonObject, name: str) -> list[Site]:
    entries = options.get(name) or []
    if isinstance(entries, list) and len(entries) <= _MAX_SITES:
        sites = [
            Site.named(entry if len(as_text(entry)) in range(1, _MAX_SITE_LENGTH + 1) else "") for entry in entries
        ]
        if all(site.host and "*" not in site.host for site in sites):
            return sites
    raise _invalid(name, f'a list of up to {_MAX_SITES} domains, such as ["example.com", "example.org/blog"]')


def _invalid(name: str, expected: str) -> HttpError:
    return HttpError(400, "invalid_web_search", f"The web search tool's `{name}` must be {expected}.", param=name)


class Result(Struct, frozen=True, omit_defaults=True):
    """One page that a search found."""

    title: str
    url: str
    snippet: str = ""
    published: str | None = None


class SearchOutcome(NamedTuple):
    """The results of a search, or the reason why it failed."""

    results: Sequence[Result] = ()
    error: SearchError | None = None

    def to_text(self) -> str:
        return explain_error(self.error) if self.error else as_json({"results": self.results})


@dataclass(slots=True)
class SearchCall:
    """A search that the model asked for."""

    id: str  # as the client sees it. Some providers number their calls from 0 in every round
    query: str  # empty if the model gave none
    outcome: SearchOutcome = field(default_factory=SearchOutcome)

    @property
    def arguments(self) -> str:
        return build_arguments(self.query)


def explain_error(error: str) -> str:
    return f"Error ({error}): {_EXPLANATIONS.get(error, 'The search engine could not be used.')}"


def build_arguments(query: str) -> str:
    return as_json({"query": query})


def parse_query(arguments: object) -> str:
    """Return the query in a call's arguments, which are an object or its JSON text, or "" if there is none."""
    if isinstance(arguments, str):
        with suppress(BadJson):  # the model is told that it gave no query
            arguments = jsontext.loads(arguments.encode(errors="replace"))
    return as_text(as_object(arguments).get("query")).strip().encode(errors="replace").decode()
