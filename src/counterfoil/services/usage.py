"""Where the money went, within what the reader may see."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from counterfoil.clock import to_datetime
from counterfoil.services.desk import Desk
from counterfoil.services.keys import KeyService
from counterfoil.services.log_query import CallQuery
from counterfoil.services.scope import visible_rows
from counterfoil.services.usage_totals import Totals
from counterfoil.store.filters import LogFilter
from counterfoil.store.usage_report import DIMENSIONS, MAX_GROUPS, Part, parts
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

PartsOf = Callable[[LogFilter, Sequence[str]], Iterable[Part]]

_TIME_FORMATS = {"hour": "%Y-%m-%dT%H:00:00Z", "day": "%Y-%m-%d", "month": "%Y-%m"}
_USUAL = ("day", "provider", "model")


def _dimensions(given: list[str]) -> list[str]:
    names = [name.strip() for text in given for name in text.split(",") if name.strip()]
    if not set(names) <= set(DIMENSIONS):
        raise ValueError(f"must be among {', '.join(DIMENSIONS)}")
    return list(dict.fromkeys(names))


class UsageQuery(CallQuery):
    group_by: Annotated[
        list[str], AfterValidator(_dimensions), Field(description=", ".join(DIMENSIONS), default_factory=list)
    ]
    limit: Annotated[int, Field(ge=1, le=MAX_GROUPS, description="How many groups to give.")] = 1000


class UsageService:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def stats(self, query: UsageQuery) -> JsonObject:
        """A judge's call is no request of a client's, so it is left out unless it is asked for."""
        return usage_report(self._parts, query, {"log_type": query.log_type or "endpoint"})

    def of_key(self, name: str, query: UsageQuery) -> JsonObject:
        key = KeyService(self._desk).find(self._desk.read(), name)
        return usage_report(self._parts, query, {"key_id": key.id, "log_type": query.log_type or ("endpoint", "judge")})

    def hourly(self, query: CallQuery) -> list[JsonObject]:
        found = _labelled(self._parts, _wanted(query, {"log_type": query.log_type or "endpoint"}), ["hour"])
        return [group | totals.in_full() for group, totals in _grouped(found, ["hour"], ["hour"])]

    def _parts(self, wanted: LogFilter, by: Sequence[str]) -> list[Part]:
        with self._desk.database.read() as connection:
            return list(parts(connection, visible_rows(self._desk.caller, wanted), by))


def usage_report(parts_of: PartsOf, query: UsageQuery, equal: Mapping[str, object]) -> JsonObject:
    wanted = _wanted(query, equal)
    found = _labelled(parts_of, wanted, _USUAL)

    def brief(among: Iterable[Part], *by: str) -> list[JsonObject]:
        return [group | totals.in_brief() for group, totals in _grouped(among, _USUAL, by)]

    usual = {
        "summary": Totals(found).summary(),
        "by_provider": brief(found, "provider"),
        "by_model": brief(found, "model", "provider"),
        "daily_usage": [
            {"date": group["day"], **totals.in_brief(), "by_model": brief(totals.parts, "model", "provider")}
            for group, totals in _grouped(found, _USUAL, ["day"])
        ],
    }
    if not (by := query.group_by):
        return usual
    groups = (
        _grouped(found, _USUAL, by) if set(by) <= set(_USUAL) else _grouped(_labelled(parts_of, wanted, by), by, by)
    )
    shown = [group | totals.in_full() for group, totals in groups[: query.limit]]
    return usual | {"groups": shown, "total_groups": len(groups)}


def _wanted(query: CallQuery, equal: Mapping[str, object]) -> LogFilter:
    wanted = query.as_filter()
    return replace(wanted, equal={**wanted.equal, **equal})


def _labelled(parts_of: PartsOf, wanted: LogFilter, by: Sequence[str]) -> list[Part]:
    return [replace(part, group=tuple(map(_labels, by, part.group))) for part in parts_of(wanted, by)]


def _labels(dimension: str, value: Any) -> list[str | None]:
    """A call counts under each of its tags."""
    if dimension in _TIME_FORMATS:
        return [to_datetime(value).strftime(_TIME_FORMATS[dimension])]
    return list(dict.fromkeys(jsontext.loads(value.encode()))) if dimension == "tag" and value else [value]


def _grouped(found: Iterable[Part], dimensions: Sequence[str], by: Sequence[str]) -> list[tuple[JsonObject, Totals]]:
    """In the order of time, and within a time the dearest first."""
    places = [dimensions.index(name) for name in by]
    groups: defaultdict[tuple[str | None, ...], Totals] = defaultdict(Totals)
    for part in found:
        for labels in product(*(part.group[place] for place in places)):
            groups[labels].parts.append(part)
    named = [(dict(zip(by, labels, strict=True)), totals) for labels, totals in groups.items()]
    named.sort(key=lambda pair: pair[1].weight, reverse=True)
    return sorted(named, key=lambda pair: [pair[0][name] or "" for name in by if name in _TIME_FORMATS])
