"""Models on the operator's own servers cost nothing, and nothing else becomes free by accident."""

from contextlib import ExitStack

import pytest

from tests.support.budgets import unique
from tests.support.gateway import Gateway
from tests.support.people import code_of
from tests.support.provider import Provider
from tests.support.recording import Studio, asks
from tests.support.samples import CHAT, CHAT_USAGE, completion
from tests.support.sidecar import Sidecar

HOSTED = CHAT.cost_usd  # of gpt-4o-mini
TAGS = [
    {"name": "qwen3:8b", "size": 5_225_388_164},
    {"name": "big:latest", "size": 384, "remote_model": "glm-4.6", "remote_host": "https://ollama.com:443"},
]


def listing(**owners):
    return {"object": "list", "data": [{"id": name, "owned_by": owner} for name, owner in owners.items()]}


OLLAMA = {"/v1/models": listing(**{"qwen3:8b": "library", "big:latest": "library"}), "/api/tags": {"models": TAGS}}
VLLM = {"/v1/models": listing(served="vllm")}
# By name: what the server answers to GET, and the provider's settings.
SERVERS = {
    "ollama": (OLLAMA, ""),
    "ollama-preset": (OLLAMA, 'preset = "ollama"'),
    "vllm": (VLLM, ""),
    "sglang": ({"/v1/models": listing(served="sglang")}, ""),
    "lmstudio": ({"/v1/models": listing(served="organization_owner")}, ""),
    "keyed-preset": ({}, 'preset = "vllm"\napi_key_env = "MOCK_KEY"'),
    "placeholder-key": (OLLAMA, 'api_key_env = "PLACEHOLDER"'),
    "proxy": ({"/v1/models": listing(**{"gpt-4o-mini": "openai"})}, ""),
    "mixed-proxy": ({"/v1/models": listing(**{"gpt-4o-mini": "openai", "mine": "vllm"})}, ""),
    "paid-vllm": (VLLM, 'api_key_env = "MOCK_KEY"'),
    "declared-paid": (VLLM, "free = false"),
    "declared-paid-preset": (VLLM, 'preset = "vllm"\nfree = false'),
    "silent": ({}, ""),
    "nonsense": ({"/v1/models": b"<html>", "/api/tags": {"models": [7, {"name": []}]}}, ""),
    "loading": ({}, ""),
    "uncapped": ({}, ""),
    "relay": ({}, ""),
}


def answering(pages, usage=CHAT_USAGE, headers=None):
    def script(exchange):
        if exchange.command == "POST":
            return exchange.reply(completion(usage, exchange.json["model"]), headers=headers)
        return exchange.reply(pages.get(exchange.path, {}), 200 if exchange.path in pages else 404, headers)

    return script


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        servers = {name: stack.enter_context(Provider()) for name in SERVERS}
        for name, server in servers.items():
            server.script = answering(SERVERS[name][0])
        yield servers


@pytest.fixture(scope="module")
def gateway(servers, tmp_path_factory):
    """Routes `SERVER/MODEL` to that model at that server."""
    config = "[resilience]\nmax_retries = 0\nbreaker_failures = 0\n"
    for name, server in servers.items():
        config += f'[providers.{name}]\nbase_url = "{server.url}"\n{SERVERS[name][1]}\n'
        for model in ("gpt-4o-mini", "qwen3:8b", "mine", "big", "gpt-oss:120b-cloud", "glm-4.6:cloud", "acme/x:nitro"):
            config += f'[models."{name}/{model}"]\nproviders = [{{ name = "{name}", model = "{model}" }}]\n'
        config += f'[models."{name}/own"]\nproviders = ["{name}"]\noutput_cost_per_1m = 100\n'
        config += f'[models."{name}/as"]\nproviders = ["{name}"]\nprice_as = "gpt-4o-mini"\n'
    with Gateway(tmp_path_factory.mktemp("local"), config, env={"PLACEHOLDER": "ollama"}) as running:
        yield running


def cost_under_a_cap(gateway, model):
    reply = CHAT.call(gateway, gateway.new_key(unique("capped"), budget_usd=1), model=model, max_tokens=100)
    return gateway.row(reply)["cost_usd"] if reply.is_success else code_of(reply)[1]


@pytest.mark.parametrize("server", list(SERVERS)[:7])
def test_a_local_model_is_free_whatever_its_name_unless_it_has_prices_of_its_own(gateway, server):
    costs = [cost_under_a_cap(gateway, f"{server}/{model}") for model in ("qwen3:8b", "gpt-4o-mini", "own", "as")]
    assert costs == [0, 0, 0.002, HOSTED]


@pytest.mark.parametrize("server", list(SERVERS)[7:-5])
def test_a_server_that_may_bill_keeps_its_prices(gateway, server):
    costs = [cost_under_a_cap(gateway, f"{server}/{model}") for model in ("gpt-4o-mini", "qwen3:8b")]
    assert costs == [HOSTED, "model_not_priced"]


@pytest.mark.parametrize("server", ["ollama", "ollama-preset"])
@pytest.mark.parametrize("model", ["gpt-oss:120b-cloud", "glm-4.6:cloud", "big"])
def test_a_local_servers_cloud_models_are_not_free(gateway, server, model):
    assert cost_under_a_cap(gateway, f"{server}/{model}") == "model_not_priced"


@pytest.mark.parametrize("server", ["silent", "nonsense"])
def test_at_a_server_that_lists_no_models_only_an_ollama_tag_is_free(gateway, server):
    models = ("qwen3:8b", "gpt-4o-mini", "gpt-oss:120b-cloud", "acme/x:nitro")
    costs = [cost_under_a_cap(gateway, f"{server}/{model}") for model in models]
    assert costs == [0, HOSTED, "model_not_priced", "model_not_priced"]


def test_a_proxy_for_both_kinds_has_only_its_local_models_free(gateway):
    assert cost_under_a_cap(gateway, "mixed-proxy/mine") == 0


def test_a_server_is_asked_once_and_one_with_a_real_key_never(gateway, servers):
    for server in ("vllm", "paid-vllm") * 2:
        cost_under_a_cap(gateway, f"{server}/gpt-4o-mini")
    asked = {name: [each.path for each in servers[name].received if each.method == "GET"] for name in servers}
    assert (asked["vllm"], asked["paid-vllm"]) == (["/v1/models"], [])


def test_a_server_that_was_loading_is_asked_again_and_a_reported_cost_still_counts(gateway, servers):
    servers["loading"].replies({"error": {"message": "Loading model"}}, status=503)
    assert cost_under_a_cap(gateway, "loading/mine") == "model_not_priced"
    servers["loading"].script = answering(VLLM)
    assert cost_under_a_cap(gateway, "loading/mine") == 0
    servers["loading"].script = answering(VLLM, CHAT_USAGE | {"cost": 0.25})
    assert cost_under_a_cap(gateway, "loading/mine") == 0.25
    spent = gateway.new_key(unique("spent"), budget_usd=0)
    assert code_of(CHAT.call(gateway, spent, model="loading/mine")) == (429, "budget_exceeded")


def test_a_proxy_that_passes_on_a_hosted_services_list_keeps_its_prices(gateway, servers):
    servers["relay"].script = answering(VLLM, headers={"CF-Ray": "8f1c2b3a4d5e6f70-LHR"})
    assert cost_under_a_cap(gateway, "relay/gpt-4o-mini") == HOSTED
    assert cost_under_a_cap(gateway, "relay/qwen3:8b") == "model_not_priced"


def test_without_a_cap_only_a_server_that_seems_local_is_asked(gateway, servers):
    servers["uncapped"].script = answering(VLLM)
    assert gateway.row(CHAT.call(gateway, model="uncapped/gpt-4o-mini"))["cost_usd"] == HOSTED
    assert len(servers["uncapped"].received) == 1
    servers["uncapped"].script = answering(VLLM, headers={"Server": "uvicorn"})
    assert gateway.row(CHAT.call(gateway, model="uncapped/gpt-4o-mini"))["cost_usd"] == 0


def test_record_and_the_sidecar_know_a_local_model_too(provider, tmp_path):
    provider.script = answering(OLLAMA)
    done = Studio(tmp_path, provider).record(
        [asks(CHAT, model="qwen3:8b")], "--budget", "1", "--config", "/dev/null", "--upstream", provider.url
    )
    assert (done.statuses, "$0.00 of $1.00" in done.stderr) == ([200], True)
    with Sidecar(tmp_path / "sidecar", provider, UPSTREAM_BASE_URL=provider.url, MAX_COST_USD="1") as sidecar:
        sidecar.http.headers["authorization"] = "Bearer ollama"
        assert sidecar.chat(model="qwen3:8b").is_success
        assert sidecar.last()[0]["cost_usd"] == 0


@pytest.mark.parametrize("model", ["qwen3:8b", "mistral-small-latest"])
def test_upstream_needs_no_settings(start, provider, model):
    provider.script = answering(OLLAMA)
    assert cost_under_a_cap(start("", args=["--upstream", provider.origin]), model) == 0
