"""Dollars may be typed as people write them, but an ambiguous amount is never guessed."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.config import load_config
from counterfoil.core import money
from counterfoil.core.errors import ConfigError
from counterfoil.sidecar.settings import read_settings

TYPED = {"$5": "5", "$0.50": "0.5", "1,000": "1000", " $ 1,234,567.5 ": "1234567.5", "$.5": "0.5", "5 USD": "5"}
UNCLEAR = ["0,50", "0,500", "1,5", "1,00", "1.000,50", "12,34,567", ",100", "1,000,", "€5", "$", "$-5", "$$5", "nan"]


@pytest.mark.parametrize(("typed", "usd"), TYPED.items())
def test_an_amount_is_read_as_it_was_meant(typed, usd):
    assert money.parse_usd(typed, "--budget") == read_settings({"MAX_COST_USD": typed}).cap == Decimal(usd) * 10**12


@pytest.mark.parametrize("typed", UNCLEAR)
def test_an_unclear_amount_is_refused(typed):
    with pytest.raises(ConfigError, match=r"^--budget: must be a number of US dollars"):
        money.parse_usd(typed, "--budget")


@given(st.decimals(0, 9_000_000, places=4), st.sampled_from(["{:f}", "{:,f}", "${:f}", "${:,f}"]))
def test_a_formatted_amount_is_read_back(usd, pattern):
    assert money.parse_usd(pattern.format(usd), "") == usd * 10**12


def test_commands_and_the_api_take_typed_amounts(gateway):
    done = gateway.run("keys", "create", "typed", "--budget", "1,000", "--run-budget", "$0.50", "--json")
    assert [json.loads(done.stdout)[name] for name in ("budget_usd", "run_budget_usd")] == [1000, 0.5]
    refused = gateway.run("keys", "update", "typed", "--budget", "0,50")
    assert (refused.returncode, "--budget: must be a number of US dollars" in refused.stderr) == (1, True)
    assert gateway.http.patch("/api/members/admin", json={"budget_usd": "$5"}).json()["budget_usd"] == 5
    recorded = gateway.run("record", "--budget", "$5", "-o", "run.cfr", "--", "true")
    assert "of $5.00 used" in recorded.stderr


def test_the_config_file_takes_typed_amounts_in_quotes(tmp_path):
    def input_price(typed):
        (path := tmp_path / "counterfoil.toml").write_text(
            f'[models.m]\nproviders = ["upstream"]\ninput_cost_per_1m = "{typed}"\nother_costs_per_1k.code = "$30"'
        )
        return load_config(path, "http://127.0.0.1:1", {}).routes[0].targets[0].prices.input_cost_per_1m

    assert (input_price("$0.50"), input_price("1,000")) == (Decimal("0.5"), 1000)
    with pytest.raises(ConfigError, match="input_cost_per_1m: must be a number of US dollars"):
        input_price("0,50")
