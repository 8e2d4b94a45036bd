import pytest

from tests.support.benchmarks import report_of


@pytest.mark.full_size
def test_it_reports_the_cost_of_a_call_and_of_verifying():
    report = report_of("ledger", "--records", "1000", "--rounds", "2", "--seconds", "0.05")
    assert "with the ledger and" in report
    assert "| Verify the bundle, peak MB |" in report
