import subprocess
import sys
from pathlib import Path

import pytest

from bench.console_pages import pages, pages_of_admins
from bench.large_log import queries


@pytest.mark.full_size
def test_it_reports_every_query_and_page_and_the_calls_beside_an_export_and_a_sweep():
    command = [sys.executable, "-m", "bench.large_log", "--rows", "10000"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env={}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    names = [line.split("|")[1].strip() for line in done.stdout.splitlines() if line.startswith("| ")]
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
