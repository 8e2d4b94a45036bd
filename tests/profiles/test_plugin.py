"""The example in docs/how-to/add-a-provider.md works as an installed package."""

import re
import tomllib
from pathlib import Path

from tests.support.samples import CHAT, CHAT_USAGE, MESSAGES, chunk, completion

GUIDE = (Path(__file__).parents[2] / "docs/how-to/add-a-provider.md").read_text()
USAGE = CHAT_USAGE | {"cache": {"hits": 60}, "billing": {"usd": 0.25}}


def example(language):
    return re.search(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]


def install(directory):
    [(group, entries)] = tomllib.loads(example("toml"))["project"]["entry-points"].items()
    (info := directory / "counterfoil_acme-1.dist-info").mkdir(parents=True)
    (info / "entry_points.txt").write_text(f"[{group}]\nacme = {entries['acme']}")
    (directory / "counterfoil_acme.py").write_text(example("python"))


def answer(exchange):
    if exchange.json.get("stream"):
        return exchange.stream([chunk({"content": "Hi"}, "stop"), chunk(usage=USAGE), b"data: [DONE]\n\n"])
    return exchange.reply(completion(USAGE, "acme-1"))


def test_a_registered_provider_is_called_metered_and_capped(start, provider, tmp_path):
    install(site := tmp_path / "site")
    provider.script = answer
    config = f'[providers.mine]\npreset = "acme"\nbase_url = "{provider.origin}"'
    gateway = start(config, env={"PYTHONPATH": str(site), "ACME_API_KEY": "made-up-acme-key"})
    key = gateway.new_key("capped", budget_usd=1.1)
    for sample, stream in [(CHAT, False), (CHAT, True), (MESSAGES, False), (MESSAGES, True)]:
        row = gateway.row(sample.call(gateway, key, model="acme-1", stream=stream))
        assert (row["cached_prompt_tokens"], row["cost_usd"], row["cost_source"]) == (60, 0.25, "reported")
        sent = provider.received[-1]
        assert (sent.path, sent.headers["x-acme-key"]) == ("/llm/v1/chat/completions", "made-up-acme-key")
    assert CHAT.call(gateway, key, model="acme-1").status_code == 429
    assert [each["kind"] for each in gateway.http.get("/api/config/providers").json()] == ["acme"]
