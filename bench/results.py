"""The figures of a run, and how they compare with LiteLLM and with Counterfoil's targets."""

from collections.abc import Iterator
from dataclasses import dataclass

TIMES_LESS_CPU_THAN_LITELLM = {"small": 20, "agent": 12, "stream": 10}
AIMS_AGAINST_SMG = {"small": 1, "agent": 0.5, "stream": 1}  # shares of its CPU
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
    """A verdict on each target of Counterfoil with everything on, if that ran."""
    if "everything" not in results:
        return
    for workload, times_less in TIMES_LESS_CPU_THAN_LITELLM.items():
        goal = f"CPU per call on {workload} at most 1/{times_less} of LiteLLM's"
        yield _against(results, "litellm", workload, goal, 1 / times_less)
    yield _against(results, "smg", "agent", "CPU per call on agent below SMG's", 1)
    for workload, share in AIMS_AGAINST_SMG.items():
        goal = f"Further aim: on {workload}, at most {share:.0%} of SMG's"
        yield _against(results, "smg", workload, goal, share)
    figures = results["everything"].figures
    start, idle = figures["start_s"], figures["idle_mb"]
    yield Target(f"Start under {MAX_START_SECONDS} s", f"{start:.2f} s", start < MAX_START_SECONDS)
    yield Target(f"Idle memory under {MAX_IDLE_MB} MB", f"{idle:.0f} MB", idle < MAX_IDLE_MB)


def _against(results: dict[str, GatewayResult], peer: str, workload: str, goal: str, share: float) -> Target:
    figure = f"{workload}.cpu_us"
    if peer not in results or figure not in results[peer].figures:
        return Target(goal, "", None)
    ratio = results["everything"].figures[figure] / results[peer].figures[figure]
    return Target(goal, fraction(ratio) if peer == "litellm" else f"{ratio:.0%}", ratio <= share)


def fraction(ratio: float) -> str:
    if ratio <= 0:  # Added latency can be too small to tell from noise.
        return "~0"
    return f"1/{1 / ratio:.1f}" if ratio < 1 else f"{ratio:.1f}x"
