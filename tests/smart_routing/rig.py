"""A gateway with a pool of models, and a provider that plays all of them and the judge."""

import uuid

from tests.support.gateway import Gateway
from tests.support.otlp import Receiver
from tests.support.samples import CHAT, MESSAGES, completion, message, response

EASY = "Hello there"
ROUTINE = "Write a Python function that merges two sorted lists."
HARD = "Design a distributed consensus algorithm, and prove that it cannot deadlock."
SETTINGS = "/api/config/server/smart-routing"
_NO_JUDGE = {"enabled": False, "model": "referee", "shadow": False, "deadline_s": 2, "shadow_sample_rate": 1}
_NO_GATE = {"confidence_below": None, "complexity_between": None, "modes": ["auto", "best"]}


def model_table(name, provider, price=None, tier=None):
    prices = f"input_cost_per_1m = {price}\noutput_cost_per_1m = {price}\n" if price else ""
    pool = f'quality_tier = "{tier}"\nauto_eligible = true\n' if tier else ""
    return f'[models."{name}"]\nproviders = ["{provider}"]\n{prices}{pool}'


def pool_config(url):
    return "\n".join(
        [
            f'[providers.mock]\nbase_url = "{url}"',
            f'[providers.flaky]\nbase_url = "{url}"',
            f'[providers.messages-only]\nbase_url = "{url}"\nprotocols = ["messages"]',
            "[resilience]\nmax_retries = 0\nbreaker_failures = 1",
            "[smart_routing.judge]\ncontext_turns = 2\ncontext_chars = 200",
            model_table("small", "mock", 1, "economy"),
            model_table("tiny", "messages-only", 0.5, "economy"),
            model_table("shaky", "flaky", 2, "balanced"),
            model_table("middle", "mock", 3, "balanced"),
            model_table("priceless", "mock", None, "premium"),
            model_table("large", "mock", 10, "premium"),
            model_table("referee", "mock", 1),
            model_table("other-referee", "messages-only", 1),
            model_table("*", "mock"),
        ]
    )


class Rig(Gateway):
    def __init__(self, folder, provider):
        self.provider, self.traces = provider, Receiver()
        super().__init__(folder, pool_config(provider.url), env=self.traces.otlp_env)

    def reset(self):
        self.provider.script, self.judge = self._play, None
        self.tune(enabled=True, judge=_NO_JUDGE | _NO_GATE)
        self.key = self.key_for()

    def tune(self, **settings):
        reply = self.http.put(SETTINGS, json=settings)
        assert reply.is_success, reply.text

    def judge_says(self, answer, **settings):
        self.judge = lambda exchange: exchange.reply(completion(model="referee", text=answer))
        self.tune(judge={"enabled": True, **settings})

    def key_for(self, allowed_models=("small", "middle", "large"), **fields):
        self.key_name = uuid.uuid4().hex
        return self.new_key(self.key_name, allowed_models=allowed_models, **fields)

    def ask(self, *turns, model="auto", sample=CHAT, key=None, headers=None, **fields):
        """The turns are the user's and the assistant's, by turns."""
        said = [{"role": ("user", "assistant")[place % 2], "content": turn} for place, turn in enumerate(turns)]
        fields.setdefault("messages" if "messages" in sample.request else "input", said)
        return sample.call(self, key or self.key, headers, model=model, **fields)

    def served(self, *turns, **options):
        """The model that the provider was asked for."""
        reply = self.ask(*turns, **options)
        assert reply.is_success, reply.text
        return self.provider.received[-1].json["model"]

    @property
    def questions(self):
        return [each for each in self.provider.received if each.body and "referee" in each.json["model"]]

    def _play(self, exchange):
        if exchange.command == "GET":
            return exchange.reply({"data": []})
        model = exchange.json["model"]
        if "referee" in model:
            return self.judge(exchange)
        if exchange.path.endswith("/count_tokens"):
            return exchange.reply({"input_tokens": 7})
        if "/responses" in exchange.path:
            return exchange.reply(response(f"resp_{uuid.uuid4().hex}", model=model))
        if exchange.json.get("stream"):
            return CHAT.script(exchange)
        return exchange.reply(message(model=model) if exchange.path == MESSAGES.path else completion(model=model))
