"""The demo's two sample jobs: a baseline that is imported, and a later one that is metered as the plug-in would."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import product

from counterfoil.core.clock import iso, now_us
from counterfoil.server.demo import provider
from counterfoil.wire.jsontext import JsonObject

Post = Callable[[str, JsonObject, str | None], Awaitable[JsonObject]]  # a path, a body, and a trial's key if any

_JOBS = "/sandbox/harbor/v2/external-jobs"
_AGENT = "sample-agent"
_ATTEMPTS = 2
_TRIAL_BUDGET_USD = 0.012
# From easy to hard.
_TASKS = (
    *("sort-orders", "fix-cart-total", "parse-addresses", "merge-customers", "export-invoices", "retry-payments"),
    *("speed-up-search", "migrate-stock", "fix-time-zones", "untangle-imports"),
)
# By job and model: the share of the tasks that it can solve.
_SKILL = {
    "import": {"sample-small": 0.3, "sample-large": 0.4},
    "plugin": {"sample-small": 0.45, "sample-large": 0.95},
}
_CLAIMED_USD = {"sample-small": 0.0003, "sample-large": 0.001}
_NO_SANDBOX = "sample-small", "migrate-stock", 1
_ENDLESS = "sample-large", "untangle-imports", 1


async def send_jobs(post: Post) -> None:
    for origin, name in (("import", "sample-last-release"), ("plugin", "sample-nightly")):
        caps = {"trial_budget_usd": _TRIAL_BUDGET_USD} if origin == "plugin" else {}
        opened = await post(_JOBS, {"harbor_job_id": name, "task_slug": name, "origin": origin, **caps}, None)
        job = _Job(post, f"{_JOBS}/{opened['job_id']}", origin)
        await asyncio.gather(*(job.run_trials(*each) for each in product(_SKILL[origin], range(_ATTEMPTS))))
        await post(f"{job.url}/finish", {}, None)


@dataclass(frozen=True)
class _Job:
    post: Post
    url: str
    origin: str

    async def run_trials(self, model: str, attempt: int) -> None:
        """Make one attempt at every task, with made-up rewards."""
        for index, task in enumerate(_TASKS):
            name, trial = f"{task}__{model}-{attempt}", (model, task, attempt)
            rng, error = random.Random(f"{self.origin} {name}"), None
            is_solved = rng.gauss(index / len(_TASKS), 0.15) < _SKILL[self.origin][model]
            if self.origin == "plugin":
                error = await self._call_model(name, trial)
            result = {
                "id": name,
                "trial_name": name,
                "task_name": task,
                "agent_info": {"name": _AGENT, "model_info": {"name": model}},
                "agent_result": {"cost_usd": _CLAIMED_USD[model] * rng.uniform(0.7, 1.3)},
                "verifier_result": None if error else {"rewards": {"reward": int(is_solved)}},
                "exception_info": error and {"exception_type": error, "exception_message": "A sample failure."},
                "started_at": iso(now_us() - rng.randrange(40, 200) * 10**6),
                "finished_at": iso(now_us()),
            }
            files = {"result.json": json.dumps(result)}
            await self.post(f"{self.url}/results", {"trial_name": name, "files": files}, None)

    async def _call_model(self, name: str, trial: tuple[str, str, int]) -> str | None:
        """Lease a trial's key and use it. Return the error with which Harbor would end the trial, if any."""
        model, task, _ = trial
        start = {"trial_name": name, "harbor_agent": _AGENT, "model": model, "task": task}
        key = (await self.post(f"{self.url}/keys", start, None))["api_key"]
        if trial == _NO_SANDBOX:
            return "EnvironmentStartTimeoutError"
        for step in range(20 if trial == _ENDLESS else 1):
            prompt = f"Step {step + 1} of {name}. {provider.HANDBOOK[:600]}"
            request = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 40}
            if "error" in await self.post("/v1/chat/completions", request, key):
                return "RateLimitError"
        return None
