"""The period and the filters that the address names."""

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
    """Only what the totals can answer, so that no choice makes the page read every call."""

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
    preset: str | None
    starts: range  # of each hour or day, in microseconds
    filters: dict[str, str]

    @classmethod
    def of(cls, choices: UsagePageQuery) -> Self:
        """Dates win over a range, which ends with the present hour or day."""
        filters = choices.model_dump(exclude={"range", "start_date", "end_date"}, exclude_none=True)
        if choices.start_date or choices.end_date:
            return cls(None, _between(choices.start_date, choices.end_date), filters)
        count, step = int(choices.range[:-1]), HOUR_US if choices.range.endswith("h") else DAY_US
        end = (now_us() // step + 1) * step
        return cls(choices.range, range(end - count * step, end, step), filters)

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

    def rows(self, **narrower: object) -> str:
        """The address of its rows in the log."""
        return link("/logs", **self._parameters(self.starts.start, self.starts.stop) | narrower)

    def rows_from(self, start: int) -> str:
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
