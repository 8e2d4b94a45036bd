"""`counterfoil prices`, and the servers and commands that use the list which it installs."""

import json
import re
from dataclasses import fields, is_dataclass
from importlib.metadata import version

import msgspec
import pytest
from genai_prices.data import providers as bundled
from genai_prices.types import ModelPrice

from counterfoil.admin import prices
from counterfoil.billing.prices import describe_prices
from counterfoil.config import Config, Provider, Target
from counterfoil.core.errors import ConfigError
from counterfoil.core.usage import Usage
from counterfoil.pricing import listings
from counterfoil.pricing.pricer import Pricer, RateKey
from tests.docs.pages import ROOT
from tests.support.budgets import MODELS, dime, statuses, uses_its_limit
from tests.support.gateway import Gateway, config_for, eventually
from tests.support.nodes import cluster
from tests.support.people import code_of
from tests.support.recording import Studio, asks
from tests.support.samples import CHAT, completion
from tests.support.sidecar import Sidecar

NEW = "gpt-99"
NEW_COST = 0.00026  # of 100 and 20 tokens, at $1 and $8 a million


def model(name=NEW, **changes):
    return {"id": name, "match": {"equals": name}, "prices": {"input_mtok": 1, "output_mtok": 8}} | changes


def excerpt(*models):
    return [{"id": "openai", "name": "OpenAI", "api_pattern": r"https://api\.openai\.com", "models": list(models)}]


def published(value):
    """The bundled list as JSON values, in the form in which it is published."""
    if isinstance(value, list):
        return list(map(published, value))
    if is_dataclass(value) or isinstance(value, ModelPrice):
        names = [field.name for field in fields(value)] if is_dataclass(value) else vars(value)
        members = {name.removesuffix("_"): getattr(value, name) for name in names if not name.startswith("_")}
        return {name: published(each) for name, each in members.items() if each is not None}
    return value


def saved(folder, document, name="list.json"):
    (path := folder / name).write_bytes(msgspec.json.Encoder(decimal_format="number").encode(document))
    return str(path)


def succeeds(install, *args):
    done = install.run(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def shown(install, name):
    return json.loads(succeeds(install, "prices", "show", name, "--json"))["prices"][0]


def cost_with(price_list, name):
    pricer = Pricer(lambda provider, _: Target(provider))
    pricer.use_price_list(price_list)
    usage = Usage(prompt_tokens=10**5, completion_tokens=0)
    return pricer.cost(RateKey(Target(Provider("openai", "https://api.openai.com/v1")), name), usage).amount / 10**11


def test_every_running_node_takes_up_a_new_list_and_a_backup_keeps_it(provider, postgres, tmp_path):
    provider.replies(completion(model=NEW))
    with cluster(tmp_path, postgres.new_database(), config_for(provider.url)) as (one, two):
        key = one.new_key("capped", budget_usd=5)
        refusal = CHAT.call(two, key, model=NEW)
        assert code_of(refusal) == (403, "model_not_priced")
        assert "counterfoil prices update" in refusal.text and "input_cost_per_1m" in refusal.text

        succeeds(one, "prices", "update", "--from", saved(tmp_path, excerpt(model())))
        for node in (one, two):
            eventually(lambda node=node: CHAT.call(node, key, model=NEW).is_success)
        first = two.row(CHAT.call(two, key, model=NEW))
        assert first["cost_usd"] == NEW_COST
        assert first["log_metadata"]["attempts"][0]["cost"]["prices"] == shown(two, NEW)["source"]

        dearer = model(prices={"input_mtok": 2, "output_mtok": 16})
        succeeds(two, "prices", "update", "--from", saved(tmp_path, {"units": {}, "providers": excerpt(dearer)}))
        eventually(lambda: one.row(CHAT.call(one, key, model=NEW))["cost_usd"] == 2 * NEW_COST)
        assert one.row(first["request_id"])["cost_usd"] == NEW_COST
        audited = [row["log_metadata"] for row in one.http.get("/api/logs?log_type=audit").json()["items"]]
        [later], [earlier] = (row["changes"] for row in audited if row["operation"] == "prices.update")
        assert (earlier["from"], later["from"]) == (None, earlier["to"])
        succeeds(one, "backup", str(tmp_path / "all.backup"))
    restored = Gateway(tmp_path / "restored")
    succeeds(restored, "restore", str(tmp_path / "all.backup"))
    assert shown(restored, NEW)["rates"]["output"] == {"usd": 16, "per": 1_000_000}


def test_a_download_serves_record_the_sidecar_and_a_server_that_starts_later(provider, tmp_path):
    studio = Studio(tmp_path, provider)
    provider.replies(excerpt(model()))
    succeeds(studio, "prices", "update", "--from", f"{provider.url}/prices?token=secret")
    assert b"secret" not in (studio.data_dir / "price_list.json").read_bytes()
    provider.replies(completion(model=NEW))
    assert f"${NEW_COST} of $5.00" in studio.record([asks(CHAT, model=NEW)], "--budget", "5").stderr
    env = {"UPSTREAM_BASE_URL": provider.url, "COUNTERFOIL_DATA_DIR": str(studio.data_dir)}
    with Sidecar(tmp_path / "sidecar", provider, **env) as sidecar:
        sidecar.chat(model=NEW)
        assert sidecar.snapshot["total_cost_usd"] == NEW_COST
    with studio:
        assert studio.row(CHAT.call(studio, model=NEW))["cost_usd"] == NEW_COST


def test_show_needs_no_server_database_or_key(tmp_path):
    install = Gateway(tmp_path, env={"MOCK_KEY": None})
    entry = shown(install, "gpt-4o-mini")
    assert entry["source"] == f"genai-prices {version('genai-prices')}: openai/gpt-4o-mini"
    assert (entry["date"], entry["rates"]["input"]) == (listings.BUNDLED_DATE, {"usd": 0.15, "per": 1_000_000})
    assert re.search(r"web_search +\$10.00 +1,000", succeeds(install, "prices", "show", "claude-haiku-4-5"))
    missing = install.run("prices", "show", NEW)
    assert (missing.returncode, "counterfoil prices update" in missing.stderr) == (1, True)

    (tmp_path / "counterfoil.toml").write_text(config_for("http://127.0.0.1:1/v1", MODELS))
    entry = shown(install, "dime")
    assert (entry["provider"], entry["source"], entry["rates"]["output"]["usd"]) == ("mock", "config", 100)
    assert not install.data_dir.exists()


@pytest.mark.skipif(version("genai-prices") in ("0.4.0", "0.4.1"), reason="genai-prices is older than the pinned one")
@pytest.mark.parametrize("name", ["claude-opus-5-6", "claude-sonnet-5-6"])
def test_the_newest_models_are_priced(name):
    [entry] = describe_prices(name, Config(), None)
    assert entry["source"].endswith(f"anthropic/{name}") and entry["rates"]["output"]["usd"] > 0


def test_the_pinned_list_has_a_date():
    [pinned] = re.findall(r"genai-prices==(\S+)", (ROOT / "requirements/runtime.txt").read_text())
    assert pinned in listings.RELEASE_DATES


def test_the_newer_list_wins_and_the_other_fills_its_gaps(tmp_path):
    def installed(document, before_an_upgrade=False):
        price_list, _ = prices.fetch_price_list(saved(tmp_path, document))
        return msgspec.structs.replace(price_list, bundled_version="0.3.0") if before_an_upgrade else price_list

    def costs(price_list):
        return [cost_with(price_list, name) for name in ("gpt-4o-mini", NEW, "gpt-4o")]

    small = excerpt(model("gpt-4o-mini"), model())
    assert costs(installed(small)) == [1, 1, 2.5]
    assert costs(installed(small, before_an_upgrade=True)) == [0.15, 1, 2.5]

    whole = published(bundled)
    [models] = [provider["models"] for provider in whole if provider["id"] == "openai"]
    models[:0] = small[0]["models"]
    assert costs(installed(whole, before_an_upgrade=True)) == [1, 1, 2.5]
    del models[:3]
    with pytest.raises(ConfigError, match="is older than the bundled list"):
        installed(whole)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"<html>Sign in</html>", "malformed"),
        (b"[" * 100_000, "nested too deeply"),
        ("[]".encode("utf-16"), "not UTF-8"),
        ([], "lists no model"),
        ({"gpt-4o": {"input_cost_per_token": 1}}, "array of providers"),
        ([{"id": "openai"}], "openai.name: Field required"),
        (excerpt(model(prices={"input_mtok": -1})), "openai/gpt-99: must have `prices`"),
        (excerpt(model(prices={"input_mtok": 1e30})), "openai/gpt-99: must have `prices`"),
        (excerpt(model(prices={"input_mtok": "cheap"})), "input_mtok"),
        (excerpt(model(prices=[])), "openai/gpt-99: must have `prices`"),
        (excerpt(model(match={"or": [{"regex": "("}]})), "not a regular expression"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_list_that_cannot_be_used_is_refused_with_its_reason(tmp_path, content, reason):
    (path := tmp_path / "list.json").write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    with pytest.raises(ConfigError, match=f"^list.json: .*{re.escape(reason)}"):
        prices.fetch_price_list(str(path))


def test_the_default_source_is_downloaded_and_a_failure_names_the_way_round(provider, monkeypatch):
    monkeypatch.setattr(prices, "DEFAULT_UPDATE_URL", f"{provider.url}/prices")
    monkeypatch.setenv("no_proxy", "*")
    provider.replies("\ufeff".encode() + json.dumps(excerpt(model()), indent=2).replace("\n", "\r\n").encode())
    assert cost_with(prices.fetch_price_list(None)[0], NEW) == 1
    provider.replies({}, status=404)
    with pytest.raises(ConfigError, match=r"the download failed: Not Found.*--from FILE"):
        prices.fetch_price_list(None)


def test_a_soft_budget_lets_an_unpriced_model_pass_and_still_stops_at_its_cap(start, provider):
    gateway = start(extra=MODELS)
    key = gateway.new_key("soft", budget_usd=0.1, budget_mode="soft")
    provider.replies(completion(model=NEW))
    assert CHAT.call(gateway, key, model=NEW).is_success
    provider.script = uses_its_limit
    assert statuses(2, lambda: dime(gateway, key)) == [200, 429]
    gateway.http.patch("/api/members/admin", json={"budget_usd": 5})
    assert code_of(CHAT.call(gateway, key, model=NEW)) == (403, "model_not_priced")
