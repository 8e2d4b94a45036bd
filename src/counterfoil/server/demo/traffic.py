"""Sample callers. They use the gateway over HTTP, as any client does."""

import asyncio
import itertools
import random
from decimal import Decimal

import aiohttp

from counterfoil.server.demo import samples
from counterfoil.services.desk import Desk
from counterfoil.services.keys import KeyService
from counterfoil.services.shapes import NewKey
from counterfoil.wire.jsontext import JsonObject

AGE_HEADER = "x-sample-age-seconds"
_WEEK_SECONDS = 7 * 86_400
_PAST_CALLS = 400
_LIVE_SECONDS = 3
_BUDGETS = {"sample-support-bot": Decimal("0.50"), "sample-evals": Decimal(2), "sample-notebook": None}


class Traffic:
    def __init__(self, desk: Desk, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._dice = random.Random(1)
        self._keys = {
            name: KeyService(desk).create(NewKey(name=name, budget_usd=budget, tags=["sample"]))["key"]
            for name, budget in _BUDGETS.items()
        }

    async def send_the_past(self) -> None:
        ages = [self._dice.triangular(0, _WEEK_SECONDS, 0) for _ in range(_PAST_CALLS)]
        await asyncio.gather(*map(self._agent_run, samples.STEPS), *map(self._question, ages))

    async def keep_sending(self) -> None:
        while True:
            await asyncio.sleep(_LIVE_SECONDS)
            await self._question(0)

    async def _question(self, age_seconds: float) -> None:
        dice = self._dice
        key = dice.choices(list(self._keys), (6, 2, 1))[0]
        model = dice.choices(("sample-small", "sample-large", "sample-unpriced"), (20, 8, 3 * (not _BUDGETS[key])))[0]
        request = _request(model, dice.choice(list(samples.QUESTIONS))) | {"stream": dice.random() < 0.6}
        await self._call(key, request, {AGE_HEADER: f"{age_seconds:.0f}"})

    async def _agent_run(self, model: str) -> None:
        request = _request(model, samples.TASK) | {"tools": [samples.SHELL]}
        for step in itertools.chain(samples.STEPS[model], [None]):
            reply = await self._call("sample-evals", request, {"x-correlation-id": f"fix-cart-with-{model}"})
            if step:
                message = (await reply.json())["choices"][0]["message"]
                result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": step[2]}
                request["messages"] += [message, result]

    async def _call(self, key: str, request: JsonObject, headers: dict[str, str]) -> aiohttp.ClientResponse:
        reply = await self._session.post(
            "/v1/chat/completions", json=request, headers={"x-api-key": self._keys[key], **headers}
        )
        await reply.read()
        return reply


def _request(model: str, question: str) -> JsonObject:
    messages = [{"role": "system", "content": samples.HANDBOOK}, {"role": "user", "content": question}]
    return {"model": model, "messages": messages, "max_tokens": 300}
