"""The runs of calls that a caller may see. Jobs are listed by themselves."""

from typing import NamedTuple

from counterfoil.services import scope
from counterfoil.services.desk import Desk
from counterfoil.store.directory import read_directory
from counterfoil.store.run_calls import Found, Totals, newest_runs, newest_totals, runs_starting

PAGE = 25
CALLS_SEARCHED = 5_000  # for one page
CALLS_SUMMED = 2_000  # of each run
_END_OF_TIME = 2**62


class Listed(NamedTuple):
    id: str
    is_session: bool
    totals: Totals
    member: str | None


class Listing(NamedTuple):
    runs: list[Listed]
    older: int | None = None  # the `before_us` of the next page


def newest(desk: Desk, before_us: int | None = None) -> Listing:
    """By the time of their last calls."""
    with desk.database.read() as connection:
        owner = scope.own(desk.caller)
        found, next_us = newest_runs(connection, owner, before_us or _END_OF_TIME, CALLS_SEARCHED, PAGE + 1)
    if len(found) > PAGE:
        next_us = found[PAGE].last_us
    if next_us is None:
        return Listing(_summed(desk, found))
    # The next page starts with that very moment, so runs that share it stay together.
    return Listing(_summed(desk, [run for run in found if run.last_us > next_us]), next_us + 1)


def starting_with(desk: Desk, text: str) -> Listing:
    with desk.database.read() as connection:
        found = {
            run.run_id: run for run in runs_starting(connection, scope.own(desk.caller), text, CALLS_SEARCHED, PAGE)
        }
    return Listing(_summed(desk, sorted(found.values())[:PAGE]))


def _summed(desk: Desk, found: list[Found]) -> list[Listed]:
    with desk.database.read() as connection:
        names: dict[int | None, str] = {each.id: each.name for each in read_directory(connection).members.values()}
        sums = [newest_totals(connection, run, scope.own(desk.caller), CALLS_SUMMED) for run in found]
    return [
        Listed(run.run_id, run.column == "session_id", total, names.get(total.member_id))
        for run, total in zip(found, sums, strict=True)
    ]
