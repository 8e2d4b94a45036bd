import json
import subprocess
import sys

import pytest

from bench.tools import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
def test_a_tiny_run_over_tls_with_everything_on_writes_a_row_for_every_call():
    options = ["--only", "tls", "--rounds", "1", "--seconds", "0.05", "--json"]
    run = subprocess.run([sys.executable, "-m", "bench", *options], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)["gateways"]["tls"]
    assert result["rows"] == result["calls"] > 0
    assert list(result["rounds"]) == ["small", "agent", "stream"]
