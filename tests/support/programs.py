"""Programs that some tests need beside Python."""

import os
from pathlib import Path

import pytest

TOOLS = (Path(__file__).parents[2] / ".tools").resolve()


def missing(reason):
    """Skips the test, except in CI, where everything must run."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
