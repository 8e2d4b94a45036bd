"""Reads the Usage page's period and filters from its URL."""

from dataclasses import dataclass
from datetime import date, datetime, time
from types import MappingProxyType
from typing import Literal, Self

from pydantic import BaseModel

from counterfoil.console.formatting import link
from counterfoil.core.clock import DAY_US, HOUR_US, iso, now_us, to_datetime, to_us
from counterfoil.core.errors import HttpError
from counterfoil.logs.query import CallQuery, Text
from counterfoil.store.logs.filters import LogFilter

RANGES = MappingProxyType({"24h": "24 hours", "7d": "7 days", "30d": "30 days", "90d": "90 days"})
_MAX_DAYS = 366
_MAX_DAYS_BY_HOUR = 2


class UsagePageQuery(BaseModel):
    """The Usage page's parameters. Stored totals can answer them all, so the page never reads every call."""

    range: Literal["24h", "7d", "30d", "90d"] = "7d"
    start_date: date | None = None
    end_date: date | None = None
    model: Text | None = None
    provider: Text | None = None
    api_key: Text | None = None
    user: Text | None = None
    workspace: Text | None = None
    tag: Text | None = None


@dataclass(frozen=True)
class Selection:
    """The period and filters that the Usage page shows. `preset` is None if dates were given."""

    preset: str | None
    starts: range  # of each hour or day, in microseconds
    filters: dict[str, str]

    @classmethod
    def from_query(cls, query: UsagePageQuery) -> Self:
        """Resolve the period. Dates override a preset range, which ends with the current hour or day."""
        filters = query.model_dump(exclude={"range", "start_date", "end_date"}, exclude_none=True)
        if query.start_date or query.end_date:
            return cls(None, _between(query.start_date, query.end_date), filters)
        count, step = int(query.range[:-1]), HOUR_US if query.range.endswith("h") else DAY_US
        end = (now_us() // step + 1) * step
        return cls(query.range, range(end - count * step, end, step), filters)

    @property
    def step(self) -> str:
        return "hour" if self.starts.step == HOUR_US else "day"

    @property
    def first(self) -> datetime:
        return to_datetime(self.starts.start)

    @property
    def last(self) -> datetime:
        return to_datetime(self.starts.stop - 1)

    def as_filter(self) -> LogFilter:
        return CallQuery.model_validate(self._parameters(self.starts.start, self.starts.stop)).as_filter()

    def logs_url(self, **narrower: object) -> str:
        """Return the URL of the selected rows in the log, with any further filters."""
        return link("/logs", **self._parameters(self.starts.start, self.starts.stop) | narrower)

    def interval_url(self, start: int) -> str:
        """Return the URL of the rows of the hour or day that begins at `start`."""
        return link("/logs", **self._parameters(start, start + self.starts.step))

    def _parameters(self, start: int, stop: int) -> dict[str, object]:
        first, last = to_datetime(start), to_datetime(stop - 1)
        ends = (first.date(), last.date()) if self.step == "day" else (iso(start), f"{last:%Y-%m-%dT%H:%M:%S.%fZ}")
        return {"log_type": "endpoint", "start_date": str(ends[0]), "end_date": str(ends[1]), **self.filters}


def _between(first: date | None, last: date | None) -> range:
    last = last or to_datetime(now_us()).date()
    first = first or last
    days = (last - first).days + 1
    if not 1 <= days <= _MAX_DAYS or first.year < 1970:
        message = f"A period runs forwards, for 1 to {_MAX_DAYS} days, in 1970 or later."
        raise HttpError(422, "invalid_request", message, param="start_date")
    start = to_us(datetime.combine(first, time.min))
    return range(start, start + days * DAY_US, HOUR_US if days <= _MAX_DAYS_BY_HOUR else DAY_US)
