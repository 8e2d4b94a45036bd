import pytest

from tests.providers.rig import ENV, Reloadable
from tests.support.gateway import config_for


@pytest.fixture(scope="module")
def reloadable(provider_server, tmp_path_factory):
    with Reloadable(tmp_path_factory.mktemp("providers"), config_for(provider_server.url), env=ENV) as running:
        yield running


@pytest.fixture
def server(reloadable, provider):
    """One server for all, to which each test gives its own file."""
    provider.script = Reloadable.answer
    return reloadable
