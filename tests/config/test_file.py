import re

import pytest

from counterfoil.config import load_config
from counterfoil.core.errors import ConfigError
from counterfoil.routing.router import Router

LOCAL = '[providers.local]\nbase_url = "http://127.0.0.1:8080/v1"\n'
MODEL = LOCAL + '[models.m]\nproviders = ["local"]\n'


@pytest.fixture
def load(tmp_path):
    def load(content, env=None):
        (tmp_path / "counterfoil.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "counterfoil.toml", None, env or {})

    return load


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (LOCAL + "auth_header = 1", "providers.local.auth_header: must be the name of a header"),
        ("[provider.local]", 'provider: unknown section. Did you mean "providers"?'),
        ('[providers.local]\nbaseurl = "x"', 'providers.local.baseurl: unknown key. Did you mean "base_url"?'),
        ("[providers.local]", "providers.local.base_url: is missing"),
        (LOCAL.replace("http://", ""), "providers.local.base_url: must be an http or https URL"),
        (LOCAL.replace("/v1", "/v1/messages"), 'must end before "/messages"'),
        (LOCAL + 'api_key_env = "UNSET"', "the variable UNSET is not set"),
        (LOCAL + 'api_key_env = "sk-pasted-key"', "api_key_env: must be the name of the environment variable"),
        (MODEL.replace('["local"]', '["locl"]'), 'there is no [providers.locl]. Did you mean "local"?'),
        (MODEL.replace("models.m", "models.gpt-4.1"), 'A name with a dot needs quotes: [models."gpt-4.1"]'),
        (MODEL.replace("models.m", "models.gpt-*"), "is not valid TOML"),
        (MODEL + "input_cost_per_1m = -1", "models.m.input_cost_per_1m: must be between 0"),
        (MODEL + 'price_variants = [{ speed = "fast" }]', "price_variants: a variant needs a price or a multiplier"),
        (MODEL + 'price_variants = [{ speed = "fast", region = "us", multiplier = 2 }]', "takes only one of"),
        (MODEL + "price_variants = [{ from_time = 16:30:00, multiplier = 2 }]", "must both be set"),
        (MODEL + "price_variants = [{ multiplier = -1 }]", "price_variants.multiplier: must be between 0 and 100"),
        (MODEL + "other_costs_per_1k = { code_execution = -1 }", "other_costs_per_1k: must be a table of names"),
        ('[logging]\nlog_input_output = "true"', "logging.log_input_output: must be true or false"),
        ("[logging]\nlog_input_output = True", "Write true or false, in lower case"),
        (MODEL + "input_cost_per_1m = 0,15", "input_cost_per_1m: is not valid TOML"),
        (LOCAL + LOCAL, "may appear only once"),
        (LOCAL.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(load, content, expected):
    with pytest.raises(ConfigError, match=f"counterfoil.toml: .*{re.escape(expected)}") as caught:
        load(content)
    assert "pasted" not in str(caught.value)


def test_a_file_from_notepad_reads_the_same(load):
    assert repr(load(MODEL.replace("\n", "\r\n").encode("utf-8-sig"))) == repr(load(MODEL))


def test_a_name_wins_and_then_the_longest_glob(load):
    patterns = ["*", "gpt-*", "gpt-5*", "gpt-5", "opus[1m]"]
    router = Router(load(LOCAL + "".join(f'[models."{each}"]\nproviders = ["local"]\n' for each in patterns)))
    models = ["opus1", "gpt-4", "gpt-5-mini", "gpt-5", "opus[1m]"]
    assert [router.route_for(model).pattern for model in models] == patterns
