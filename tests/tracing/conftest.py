import pytest

from tests.support.gateway import Gateway, config_for
from tests.support.otlp import Receiver

SETTINGS = """
[models.sonnet]
providers = ["mock"]
input_cost_per_1m = 3
output_cost_per_1m = 15
cached_read_cost_per_1m = 0.30
cached_write_cost_per_1m = 3.75

[tracing]
allow_hosts = ["127.0.0.1"]

[security]
allow_origins = ["http://app.test"]
"""


@pytest.fixture(scope="module")
def otlp():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def langfuse():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def traced(provider_server, otlp, langfuse, tmp_path_factory):
    """Keeps bodies, sends to both of the operator's backends, and logs each request as JSON."""
    env = otlp.otlp_env | langfuse.langfuse_env
    env |= {
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20made-up-otlp-token-31d9,x-dataset=production",
        "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION": "gzip",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        "FASTAPI_OTEL_AUTO_CONFIGURE": "true",
    }
    config, args = config_for(provider_server.url, SETTINGS, None), ["--log-format", "json", "--log-level", "info"]
    with Gateway(tmp_path_factory.mktemp("traced"), config, args, env) as running:
        running.set_logging(log_input_output=True)
        yield running


@pytest.fixture
def generation_of(langfuse):
    def generation_of(reply, backend=langfuse):
        (span,) = backend.wait_for(**{"langfuse.observation.metadata.request_id": reply.headers["x-request-id"]})
        return span

    return generation_of
