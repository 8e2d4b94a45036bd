import os
from contextlib import ExitStack

import pytest

from tests.sdk.rig import Rig
from tests.support.gateway import Gateway, config_for


@pytest.fixture(scope="module")
def sdk_server(provider_server, tmp_path_factory):
    """Not the shared gateway, because these tests change the workspace's setting."""
    with Gateway(tmp_path_factory.mktemp("sdk"), config_for(provider_server.url)) as running:
        yield running


@pytest.fixture
def rig(sdk_server, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("COUNTERFOIL_")]:
        monkeypatch.delenv(name)
    with ExitStack() as stack:
        rig = Rig(sdk_server, tmp_path, stack)
        for name, value in rig.env.items():
            monkeypatch.setenv(name, value)
        yield rig
