import os
import sys

import psutil
import pytest

from bench.process import PinnedProcess
from tests.support.gateway import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def test_a_tree_is_pinned_scrubbed_and_stopped_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    our_cores = os.sched_getaffinity(0)
    core = max(our_cores)
    process = PinnedProcess(["sh", "-c", "trap 'kill $!; wait' TERM; sleep 60 & wait"], tmp_path, {"GIVEN": "1"}, core)
    try:
        root = psutil.Process(process.pid)
        [child] = eventually(root.children)
        assert child.cpu_affinity() == [core]
        assert root.environ() == {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path / "home"), "GIVEN": "1"}
        assert os.sched_getaffinity(0) == our_cores
    finally:
        process.stop()
    assert not process.running
    assert not child.is_running()
