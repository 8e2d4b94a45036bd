"""Orders a model's deployments by its strategy, and keeps each run on the one that last answered it."""

import asyncio
import logging
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from hashlib import sha256
from typing import Literal, NamedTuple

from counterfoil.config import ModelRoute, Target
from counterfoil.config.types import Strategy
from counterfoil.core.errors import StoreUnavailable
from counterfoil.routing.limits import DeploymentLimits

logger = logging.getLogger(__name__)

_MAX_RUNS = 10_000  # about 4 MB. The log has the others
_IDLE_SECONDS = 3600  # after which most prompt caches have expired
_LOG_TIMEOUT_SECONDS = 0.5

# Takes the values that a log row must have and the seconds to look back, and returns that row's deployment.
FindDeployment = Callable[[dict[str, object], int], Awaitable[str | None]]


class RunKey(NamedTuple):
    """One run's or session's calls to one model."""

    workspace_id: int
    model: str
    label: Literal["correlation_id", "session_id"]
    value: str


def deployment_name(route: ModelRoute, target: Target) -> str:
    """Return the name under which a deployment is counted. Models that lead to the same one share its counts."""
    return f"{target.provider.name}/{target.model_glob or target.model or route.pattern}"


class Balancer:
    """What one node knows of its deployments: their open calls, their limits, and which runs use each."""

    def __init__(self, limits: DeploymentLimits | None = None, find: FindDeployment | None = None) -> None:
        self.limits = limits or DeploymentLimits()
        self.open_calls: Counter[str] = Counter()
        self._find = find
        self._runs: OrderedDict[RunKey, tuple[str, float]] = OrderedDict()  # the deployment, and when it was last used

    def order(
        self,
        route: ModelRoute,
        strategy: Strategy,
        targets: Sequence[Target],
        seed: str,
        price: Callable[[Target], int | None],
        current: str | None = None,
    ) -> list[Target]:
        """Return the targets in the order to try them, with the `current` deployment first and standbys last.

        One seed gets the same order by weight on every node, and keeps it when another deployment comes or goes.
        """

        def rank(target: Target) -> tuple[bool, bool, float, float]:
            name, weight, load = deployment_name(route, target), target.weight or 1, 0.0
            if strategy == "least-busy":
                load = self.open_calls[name] / weight
            elif strategy == "cheapest":
                load = math.inf if (cost := price(target)) is None else cost
            return target.weight == 0, name != current, load, _draw(seed, name) / weight

        return sorted(targets, key=rank)

    async def find_deployment(self, keys: Sequence[RunKey]) -> str | None:
        """Return the deployment of a run. The log has it if the run began on another node or before a restart."""
        if (known := self._recall(keys)) or self._find is None:
            return known
        try:
            async with asyncio.timeout(_LOG_TIMEOUT_SECONDS):
                for key in keys:
                    equal = {"workspace_id": key.workspace_id, "model": key.model, key.label: key.value}
                    if known := await self._find(equal, _IDLE_SECONDS):
                        break
        except (StoreUnavailable, TimeoutError):
            logger.info("A call is balanced as that of a new run: the log cannot be read.")
        return self._recall(keys) or known  # another of its calls may have chosen meanwhile

    def remember(self, keys: Sequence[RunKey], deployment: str) -> None:
        for key in keys:
            self._runs[key] = deployment, time.monotonic()
            self._runs.move_to_end(key)
        while len(self._runs) > _MAX_RUNS:
            self._runs.popitem(last=False)

    def _recall(self, keys: Sequence[RunKey]) -> str | None:
        known = filter(None, map(self._runs.get, keys))
        return next((name for name, used_at in known if time.monotonic() - used_at < _IDLE_SECONDS), None)


def _draw(seed: str, deployment: str) -> float:
    """Draw an exponential number by hashing. Divided by weights, the lowest falls to each in proportion to its own."""
    digest = sha256(ascii((seed, deployment)).encode()).digest()
    return -math.log((int.from_bytes(digest[:6]) + 1) / 2**48)
