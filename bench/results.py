"""The figures of a run, and how they compare with LiteLLM and with Counterfoil's targets."""

from collections.abc import Iterator
from dataclasses import dataclass

TIMES_LESS_CPU_THAN_LITELLM = {"small": 20, "agent": 15, "stream": 10}
MAX_CPU_FOR_LIMITS = 0.15
MAX_START_SECONDS = 2
MAX_IDLE_MB = 150


@dataclass(frozen=True)
class Round:
    """One workload against one gateway, once."""

    calls: int
    cpu_us: float
    added_ms: float
    added_loaded_ms: float


@dataclass(frozen=True)
class GatewayResult:
    """`figures` holds the medians, by names such as `start_s` and `small.cpu_us`."""

    version: str
    calls: int
    rows: int | None
    figures: dict[str, float]
    rounds: dict[str, list[Round]]


@dataclass(frozen=True)
class Target:
    goal: str
    measured: str
    met: bool | None  # None if the run lacks the workload, or the gateway to compare with.


def ratios_to_litellm(results: dict[str, GatewayResult]) -> dict[str, dict[str, float]]:
    """Each other gateway's figures over LiteLLM's. Empty if LiteLLM did not run."""
    if "litellm" not in results:
        return {}
    baseline = results["litellm"].figures
    return {
        name: {figure: value / baseline[figure] for figure, value in result.figures.items()}
        for name, result in results.items()
        if name != "litellm"
    }


def targets(results: dict[str, GatewayResult]) -> Iterator[Target]:
    """A verdict on each of Counterfoil's targets, if it ran."""
    if "counterfoil" not in results:
        return
    ratios = ratios_to_litellm(results).get("counterfoil", {})
    for workload, times_less in TIMES_LESS_CPU_THAN_LITELLM.items():
        goal = f"CPU per call on {workload} at most 1/{times_less} of LiteLLM's"
        if (ratio := ratios.get(f"{workload}.cpu_us")) is None:
            yield Target(goal, "", None)
        else:
            yield Target(goal, fraction(ratio), ratio <= 1 / times_less)
    yield _cost_of_limits(results)
    yield _against_smg(results)
    figures = results["counterfoil"].figures
    start, idle = figures["start_s"], figures["idle_mb"]
    yield Target(f"Start under {MAX_START_SECONDS} s", f"{start:.2f} s", start < MAX_START_SECONDS)
    yield Target(f"Idle memory under {MAX_IDLE_MB} MB", f"{idle:.0f} MB", idle < MAX_IDLE_MB)


def _against_smg(results: dict[str, GatewayResult]) -> Target:
    goal = "With bodies on, CPU per call on agent below SMG's"
    cpu = [results[name].figures.get("agent.cpu_us") if name in results else None for name in ("bodies", "smg")]
    if None in cpu:
        return Target(goal, "", None)
    return Target(goal, f"{cpu[0] / cpu[1]:.2f} of it", cpu[0] < cpu[1])


def _cost_of_limits(results: dict[str, GatewayResult]) -> Target:
    goal = f"A budget and a rate limit add under {MAX_CPU_FOR_LIMITS:.0%} CPU on small"
    if "capped" not in results or "small.cpu_us" not in results["capped"].figures:
        return Target(goal, "", None)
    added = results["capped"].figures["small.cpu_us"] / results["counterfoil"].figures["small.cpu_us"] - 1
    return Target(goal, f"{added:+.1%}", added < MAX_CPU_FOR_LIMITS)


def fraction(ratio: float) -> str:
    if ratio <= 0:  # Added latency can be too small to tell from noise.
        return "~0"
    return f"1/{1 / ratio:.1f}" if ratio < 1 else f"{ratio:.1f}x"
