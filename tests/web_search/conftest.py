import pytest

from tests.support.gateway import Gateway, config_for
from tests.support.provider import Provider
from tests.web_search.rig import PAGES, SEARCH_KEY, Chat, Messages, Responses

CONFIG = """
[providers.chat]
base_url = "{url}"
protocols = ["chat"]

[providers.claude]
base_url = "{url}"
protocols = ["messages"]

[providers.native]
base_url = "{url}"
web_search = true

[models]
m = {{ providers = ["mock"], input_cost_per_1m = 0, output_cost_per_1m = 5000, web_search_cost_per_1k = 10 }}
on-chat = {{ providers = ["chat"] }}
on-messages = {{ providers = ["claude"] }}
native = {{ providers = ["native"] }}

[web_search]
url = "{engine}"
"""


@pytest.fixture(scope="module")
def engine_server():
    with Provider() as server:
        yield server


@pytest.fixture
def engine(engine_server):
    engine_server.reset()
    engine_server.replies({"results": PAGES})
    return engine_server


@pytest.fixture(scope="module")
def searching_gateway(provider_server, engine_server, tmp_path_factory):
    extra = CONFIG.format(url=provider_server.url, engine=engine_server.origin)
    config = config_for(provider_server.url, extra, bodies=None)
    with Gateway(tmp_path_factory.mktemp("search"), config, env={"OLLAMA_API_KEY": SEARCH_KEY}) as running:
        running.set_logging(log_input_output=True)
        running.http.put("/api/config/server/web-search", json={"enabled": True}).raise_for_status()
        yield running


@pytest.fixture
def gateway(searching_gateway, engine):
    return searching_gateway


@pytest.fixture
def settings(gateway):
    """Changes a section of settings for this test."""
    before = {}

    def change(section="web-search", **values):
        path = f"/api/config/server/{section}"
        before.setdefault(path, gateway.http.get(path).json())
        gateway.http.put(path, json=values).raise_for_status()

    yield change
    for path, values in before.items():
        gateway.http.put(path, json=values).raise_for_status()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streams(request):
    return request.param


@pytest.fixture(params=[Messages, Responses, Chat])
def client(request, gateway, streams):
    return request.param(gateway, streams)
