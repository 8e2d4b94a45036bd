"""The spans of one trial of an agent run, made after it has ended."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from counterfoil.ids import trace_id_for
from counterfoil.tracing.spans import Span, as_root, observation, of_the_trace, span_id_for


@dataclass(frozen=True)
class TrialTrace:
    job_id: str
    correlation_id: str
    member_id: int
    member_name: str
    otel_trace_id: str | None  # of the request that submitted the job
    trial_id: str
    agent: str
    task: str
    model: str | None
    started_us: int
    finished_us: int
    phases: Mapping[str, tuple[int, int]]  # when each began and ended
    reward: float | None
    error_type: str | None


def trial_spans(trial: TrialTrace, label: Callable[[str | None], str | None]) -> list[Span]:
    """`label` is the privacy gate's."""
    trace_id, span_id = trace_id_for(trial.correlation_id), span_id_for(trial.job_id, trial.trial_id)
    correlation_id, agent, error = label(trial.correlation_id) or "", label(trial.agent), label(trial.error_type)
    shared = of_the_trace(correlation_id, trial.member_name, trial.job_id, correlation_id, trial.otel_trace_id)
    facts = {
        "job_id": trial.job_id,
        "trial_id": label(trial.trial_id),
        "agent": agent,
        "task": label(trial.task),
        "model": label(trial.model),
        "reward": trial.reward,
    }
    attributes = shared | as_root() | observation("agent", facts, error)
    attributes |= {f"harbor.{name}": value for name, value in facts.items()}
    attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent, "error.type": error}
    whole = Span("harbor.trial", trace_id, span_id, None, trial.started_us, trial.finished_us, attributes, error=error)
    of_a_phase = shared | observation("span", {})
    return [
        whole,
        *(
            Span(f"harbor.phase.{name}", trace_id, span_id_for(span_id, name), span_id, *times, of_a_phase)
            for name, times in trial.phases.items()
        ),
    ]
