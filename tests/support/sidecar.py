"""A real `counterfoil sidecar` process, and its files as the original's readers take them."""

import json

from tests.support.gateway import Gateway
from tests.support.samples import HELLO, completion

MODEL = "deepseek/deepseek-chat"
STATS, PAYLOADS = "proxy_inferences.jsonl", "proxy_inference_payloads.jsonl"


def billed(cost, **fields):
    return completion({"prompt_tokens": 100, "completion_tokens": 20, "cost": cost}, MODEL) | fields


def strictly(text):
    def refuse(constant):
        raise ValueError(constant)

    return json.loads(text, parse_constant=refuse)


class Sidecar(Gateway):
    command = "sidecar"

    def __init__(self, folder, provider, **env):
        super().__init__(folder, env={"UPSTREAM_BASE_URL": provider.origin, "PROXY_DATA_DIR": f"{folder}/data", **env})

    def chat(self, **fields):
        return self.http.post("/api/v1/chat/completions", json={"model": MODEL, "messages": HELLO} | fields)

    def lines(self, name):
        return [strictly(line) for line in (self.data_dir / name).read_text().splitlines()]

    def last(self):
        return self.lines(STATS)[-1], self.lines(PAYLOADS)[-1]

    @property
    def snapshot(self):
        return json.loads((self.data_dir / "proxy_usage.json").read_text())
