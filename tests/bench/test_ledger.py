import subprocess
import sys

import pytest

from bench.tools import ROOT


@pytest.mark.full_size
def test_it_reports_the_cost_of_a_call_and_of_verifying():
    command = [sys.executable, "-m", "bench.ledger", "--records", "1000", "--rounds", "2", "--seconds", "0.05"]
    done = subprocess.run(command, cwd=ROOT, env={}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "with the ledger and" in done.stdout
    assert "| Verify the bundle, peak MB |" in done.stdout
