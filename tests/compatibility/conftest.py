from functools import partial

import pytest

from tests.compatibility.stored import FIXTURES, Fixture


@pytest.fixture(params=sorted(path.name for path in FIXTURES.iterdir() if path.is_dir()))
def unpack(request, tmp_path):
    """Unpacks an archive into the test's directory, for each release in turn."""
    return partial(Fixture, FIXTURES / request.param, folder=tmp_path)
