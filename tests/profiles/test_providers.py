import pytest

from counterfoil.config import load_config
from counterfoil.core.errors import ConfigError
from counterfoil.core.usage import Usage
from counterfoil.profiles.providers import PROFILES, ProviderProfile, profile_for_url
from counterfoil.wire.usage import read_cost, read_usage


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(table="", **env):
        (tmp_path / "counterfoil.toml").write_text(table and f"[providers.p]\n{table}")
        [provider] = load_config(None, None, env).providers
        return provider

    return load


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("https://eu.openrouter.ai/api/v1", "openrouter"),
        ("https://API.X.AI:443/v1", "xai"),
        ("https://api.perplexity.ai", "perplexity"),
        ("https://acme.openai.azure.com/openai/v1", "azure"),
        ("https://bedrock-runtime.eu-west-1.amazonaws.com/openai/v1", "bedrock"),
        ("https://openrouter.ai.example/v1", "custom"),
        ("https://proxy.example/openrouter.ai", "custom"),
        ("http://127.0.0.1:11434/v1", "custom"),
    ],
)
def test_a_profile_is_found_by_the_host_alone(url, kind):
    assert profile_for_url(url).kind == kind


def test_a_known_host_gives_its_habits_but_neither_its_key_nor_its_protocols(load):
    provider = load('base_url = "https://api.x.ai/v1"', XAI_API_KEY="made-up")
    assert (provider.profile, provider.reports_cost, provider.searches_itself) == (PROFILES["xai"], True, True)
    assert (provider.kind, provider.api_key, "messages" in provider.protocols) == ("custom", None, True)


@pytest.mark.parametrize("kind", ["openai", "anthropic", "openrouter"])
def test_a_provider_from_the_environment_equals_its_preset(load, kind):
    env = {PROFILES[kind].key_variable: "made-up"}
    implied, declared = load(**env), load(f'preset = "{kind}"', **env)
    assert implied.kind == kind
    assert vars(implied) == vars(declared) | {"name": kind}


def test_another_server_under_openais_variable_does_not_get_its_preset(load):
    provider = load(OPENAI_API_KEY="made-up", OPENAI_BASE_URL="http://127.0.0.1:8080/v1")
    assert (provider.kind, provider.searches_itself, "messages" in provider.protocols) == ("custom", False, True)


def test_a_profiles_usage_spellings_add_to_the_common_ones():
    spellings = {"prompt_tokens": "read", "cache_read_tokens": "cache.hits"}
    acme = ProviderProfile("acme", "https://acme.example", usage_fields=spellings, cost_field="bill.usd")
    own = {"read": 9, "completion_tokens": 2, "total_tokens": 11, "cache": {"hits": 4}, "bill": {"usd": 0.5}}
    common = {"input_tokens": 9, "output_tokens": 2, "prompt_cache_hit_tokens": 4, "cost": 0.5, "cache": "none"}
    for reported in (own, common):
        assert read_usage(reported, acme) == Usage(prompt_tokens=9, completion_tokens=2, cache_read_tokens=4)
        assert read_cost(reported, acme) == 500_000_000_000


@pytest.mark.parametrize(
    ("preset", "source", "problem"),
    [
        ("acmi", "", 'Did you mean "acme"'),
        ("acme", "import absent_module", "cannot be loaded.*absent_module"),
        ("acme", "PROFILE = {}", "must be a ProviderProfile"),
        ("acme", "PROFILE = P('other', '')", 'of kind "acme"'),
        ("acme", "PROFILE = P('acme', '', protocols=('morse',))", "unknown protocol morse"),
        ("acme", "PROFILE = P('acme', '', usage_fields={'words': 'w'})", "words is not one of"),
    ],
)
def test_a_faulty_plugin_is_named_and_harms_no_other_preset(load, tmp_path, monkeypatch, preset, source, problem):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "entry_points.txt").write_text(f"[counterfoil.providers]\nacme = {tmp_path.name}:PROFILE")
    header = "from counterfoil.profiles.providers import ProviderProfile as P\n"
    (tmp_path / f"{tmp_path.name}.py").write_text(header + source)
    monkeypatch.syspath_prepend(tmp_path)
    assert load('preset = "ollama"').kind == "ollama"
    with pytest.raises(ConfigError, match=f"providers.p.preset: .*{problem}"):
        load(f'preset = "{preset}"')
