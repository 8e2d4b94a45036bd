"""Recordings of calls that were routed, retried, translated and searched for."""

import json

from tests.support.provider import Provider
from tests.support.recording import Studio, asks
from tests.support.samples import MESSAGES, RESPONSES
from tests.web_search.rig import PAGES, SEARCH_KEY, plays, search

FETCHED_KEY = "made-up-fetched-key-40be"
CONFIG = """
[providers.down]
base_url = "{engine}/down"

[providers.chat]
base_url = "{url}"
protocols = ["chat"]
api_key_command = ["echo", "{key}"]

[models.house]
providers = ["down", "chat"]
input_cost_per_1m = 0
output_cost_per_1m = 5000
quality_tier = "economy"
auto_eligible = true

[smart_routing]
enabled = true

[web_search]
enabled = true
provider = "ollama"
url = "{engine}"
"""


def test_they_replay_as_they_came_and_go_live_as_they_were_recorded(provider, tmp_path):
    def asking(sample, text, tool, **fields):
        return asks(sample, text, model="auto", tools=[tool], **fields)

    first = asking(MESSAGES, "Tides?", {"type": "web_search_20250305", "name": "web_search"}, max_tokens=20)
    second = asking(RESPONSES, f"{FETCHED_KEY} {SEARCH_KEY}", {"type": "web_search"}, max_output_tokens=20)
    streamed = first | {"body": first["body"] | {"stream": True}}
    with Provider() as engine:
        engine.script = lambda each: each.reply({"results": PAGES}, status=503 if "down" in each.path else 200)
        studio = Studio(tmp_path, provider, CONFIG.format(url=provider.url, engine=engine.origin, key=FETCHED_KEY))
        studio.env["OLLAMA_API_KEY"] = SEARCH_KEY
        plays(provider, ("", search()), ("At noon.",), ("", search()), ("Later.",))

        recorded = studio.record([first, streamed], "--budget", "0.3")  # each round costs $0.10
        assert recorded.statuses == [200, 200] and "$0.30 of $0.30 used" in recorded.stderr
        assert "sea.example" in recorded.replies[0][1] and "budget_exceeded" in recorded.replies[1][1]
        assert studio.replay([first, streamed]).replies == recorded.replies
        assert json.loads(studio.run("usage", "run.cfr", "--json").stdout)["summary"]["total_requests"] == 2
        assert "/v1/messages" in studio.run("logs", "run.cfr", "last").stdout

        live = studio.replay([first, first, second], "--live", "--out", "run.cfr")
    assert (live.replies[0], len(provider.received)) == (recorded.replies[0], 5)
    assert live.statuses == [200] * 3 and "Later." in live.replies[2][1]
    kept = (tmp_path / "run.cfr").read_text()
    assert (FETCHED_KEY in kept, SEARCH_KEY in kept) == (False, False)


def test_a_stream_whose_second_round_failed_replays_with_its_own_status(provider, tmp_path):
    asked = asks(MESSAGES, model="house", tools=[{"type": "web_search_20250305", "name": "web_search"}], stream=True)
    with Provider() as engine:
        engine.script = lambda each: each.reply({"results": PAGES}, status=400 if "down" in each.path else 200)
        studio = Studio(tmp_path, provider, CONFIG.format(url=provider.url, engine=engine.origin, key=FETCHED_KEY))
        plays(provider, ("", search()))
        searches = provider.script
        provider.script = lambda each: searches(each) if len(provider.received) == 1 else each.reply({}, status=400)
        recorded = studio.record([asked])
    assert recorded.statuses == [200] and "provider_error" in recorded.replies[0][1]
    assert studio.replay([asked]).replies == recorded.replies
