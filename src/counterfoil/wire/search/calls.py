"""One search: the model's query, the outcome, and the text that tells the model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal, NamedTuple

from msgspec import Struct

from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, as_json, as_object, as_text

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
