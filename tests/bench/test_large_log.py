import pytest

from bench.console_pages import pages, pages_of_admins
from bench.large_log import queries
from tests.support.benchmarks import report_of


@pytest.mark.full_size
def test_it_reports_every_query_and_page_and_the_calls_beside_an_export_and_a_sweep():
    report = report_of("large_log", "--rows", "10000")
    names = [line.split("|")[1].strip() for line in report.splitlines() if line.startswith("| ")]
    assert names == [
        "Query",
        *(name for name, *_ in queries()),
        "Console page",
        *pages("call", "run"),
        *pages_of_admins(),
        "Calls during",
        "Nothing else",
        "An export",
        "A sweep of half",
    ]
