"""Which agents and jobs the plug-in takes, and what it gives them. Harbor builds each agent, but runs none."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.jail import installed

PROVIDER_KEY = "made-up-key-of-the-user-41c9"
SANDBOX_URL = "http://192.0.2.1:8780"
NO_BASE_URL = {"acp", "cline-cli", "cortex-code", "cursor-cli", "devin", "eve", "fabric", "junie", "rovodev-cli"}
ONLY_GEMINI = {"gemini-cli", "antigravity-cli", "antigravity-sdk"}


def job(name="terminus-2", model="openai/gpt-5-mini", config=None, agent=None, **case):
    return {"config": {"agents": [{"name": name, "model_name": model, **(agent or {})}], **(config or {})}, **case}


REFUSED = {
    "Set COUNTERFOIL_URL": job(env={"COUNTERFOIL_URL": ""}),
    "did not take the job. HTTP 401": job(env={"COUNTERFOIL_API_KEY": "made-up-wrong-key"}),
    "plain http would show the API key": job(env={"COUNTERFOIL_URL": SANDBOX_URL}),
    "`trial_cap` is not an option": job(options={"trial_cap": 1}),
    "trial_budget_usd": job(options={"trial_budget": -1}),
    "Set COUNTERFOIL_SANDBOX_URL": job("codex", env={"COUNTERFOIL_SANDBOX_URL": ""}),
    "may not use `openai/o3`": job(model="openai/o3"),
    "leave out --base-url": job(agent={"base_url": "http://127.0.0.1:1/v1"}),
    "OPENAI_API_KEY in --ae": job(agent={"env": {"OPENAI_API_KEY": "made-up"}}),
    "MINE in --ae": job(agent={"env": {"MINE": "${COUNTERFOIL_API_KEY}"}}),
    "JUDGE in --ve": job(config={"verifier": {"env": {"JUDGE": PROVIDER_KEY}}}),
    "began without the plug-in": job(is_resuming=True),
    "--install-only": job(config={"install_only": True}),
}
PATHS = {
    "claude-code anthropic/claude-haiku-4-5": "",
    "terminus-2 anthropic/claude-haiku-4-5": "",
    "mini-swe-agent anthropic/claude-haiku-4-5": "",
    "terminus-2 gemini/gemini-2.5-pro": "/v1",
    "codex openai/gpt-5-mini": "/v1",
    "my_agent:MyAgent openai/gpt-5-mini": "/v1",
}


@pytest.fixture(scope="module")
def own_key(gateway):
    return gateway.new_key("evals", allowed_models=["gpt-*", "claude-*", "gemini-*"])


@pytest.fixture(scope="module")
def outcomes(gateway, own_key, user_env, tmp_path_factory):
    env = {"COUNTERFOIL_URL": gateway.url, "COUNTERFOIL_API_KEY": own_key, "COUNTERFOIL_SANDBOX_URL": SANDBOX_URL}
    env |= dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "A_COPY"], PROVIDER_KEY)
    cases = json.dumps(REFUSED | {name: job(*name.split()) for name in PATHS})
    command = [installed("harbor/bin/python"), Path(__file__).with_name("agent_probe.py")]
    folder = tmp_path_factory.mktemp("probe")
    done = subprocess.run(command, input=cases, cwd=folder, env=user_env | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_metered_is_refused_with_its_cause(outcomes, message):
    assert message in outcomes[message]["refusal"]


@pytest.mark.parametrize("case", PATHS)
def test_an_agent_gets_the_url_that_it_can_reach_in_the_form_that_it_expects(outcomes, gateway, case):
    assert outcomes[case]["url"] == (gateway.url if case.startswith("terminus-2") else SANDBOX_URL) + PATHS[case]


def test_each_of_harbor_s_agents_is_refused_or_gets_a_trial_s_key_and_no_other(outcomes, gateway, own_key):
    built_in = {name: each for name, each in outcomes.items() if name not in {*REFUSED, *PATHS, "oracle", "nop"}}
    assert {name: each["error"] for name, each in built_in.items() if "error" in each} == {}
    assert {
        name: each["refusal"] for name, each in built_in.items() if "refusal" in each
    }.keys() == NO_BASE_URL | ONLY_GEMINI
    for name in built_in.keys() - NO_BASE_URL - ONLY_GEMINI:
        agent = built_in[name]
        assert agent["url"].startswith((gateway.url, SANDBOX_URL)), name
        assert agent["key"].startswith("sk-"), name
        assert not {own_key, PROVIDER_KEY} & {agent["key"], *agent["env"]}, name
