import pytest

from tests.support.budgets import MODELS, uses_its_limit
from tests.support.gateway import Gateway, config_for

ALIASES = """
[models."small-in-name"]
providers = [{ name = "mock", model = "huge" }]
"""


@pytest.fixture(scope="module")
def priced_server(provider_server, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("priced"), config_for(provider_server.url, MODELS + ALIASES)) as running:
        yield running


@pytest.fixture
def priced(priced_server, provider):
    """A gateway with the models of `support.budgets`, whose provider uses every token that it may."""
    provider.script = uses_its_limit
    return priced_server
