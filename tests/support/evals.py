"""Harbor job directories with made-up results, and simulated evals whose true mean is known."""

import json
import random
import uuid
from itertools import product

from counterfoil.evals.statistics import difference_interval, mean_interval

# How tasks are scored: the draws that a score averages, and how alike the tasks are in difficulty.
REWARDS = {
    "0 or 1, one attempt": (1, 2),
    "0 or 1, three attempts": (3, 2),
    "0 or 1, five attempts at tasks that are easy or hard": (5, 0.7),
    "Fractions, widely spread": (12, 2),
    "Fractions, close together": (12, 20),
}


def write_trial(job, task, reward, *, agent="coder", model="m", cost=0.25, error=None, **fields):
    """Write a trial as Harbor does, with only the fields that old versions have. `reward` may be a dict or None."""
    name = f"{task[:32].replace('/', '-')}__{uuid.uuid4().hex[:7]}"
    rewards = reward if isinstance(reward, dict) else {"reward": reward}
    result = {
        "id": str(uuid.uuid4()),
        "trial_name": name,
        "task_name": task,
        "agent_info": {"name": agent, "version": "1", "model_info": model and {"name": model, "provider": "openai"}},
        "agent_result": {"cost_usd": cost},
        "verifier_result": None if reward is None else {"rewards": rewards},
        "exception_info": error and {"exception_type": error, "exception_message": "It failed."},
        "started_at": "2026-12-01T10:00:00Z",
        "finished_at": "2026-12-01T10:04:00Z",
    }
    (job / name).mkdir(parents=True)
    (job / name / "result.json").write_text(json.dumps(result | fields, indent=4))
    return job / name


def write_job(job, rewards, **options):
    """Write one trial for each reward of each task. A string stands for an error that left no reward."""
    for task, attempts in rewards.items():
        for each in attempts:
            write_trial(
                job, task, **{"reward": None, "error": each} if isinstance(each, str) else {"reward": each}, **options
            )
    return job


def coverage(kind, tasks, mean, gain, runs):
    """Return how often the interval holds the true mean or, given a `gain`, the true difference from a baseline.

    The new agent closes that part of each task's gap to 1.
    """
    (draws, likeness), rng = REWARDS[kind], random.Random(f"{kind} {tasks} {mean} {gain}")

    def score(chance):
        return sum([rng.random() < chance for _ in range(draws)]) / draws

    # Each run samples a large population, which is quicker than making new tasks and has an exact mean.
    chances = [rng.betavariate(mean * likeness, (1 - mean) * likeness) for _ in range(5000)]
    if gain is None:
        population, interval = list(map(score, chances)), mean_interval
        true = sum(population) / len(population)
    else:
        population, interval = [(score(p + gain * (1 - p)), score(p)) for p in chances], difference_interval
        true = sum(new - old for new, old in population) / len(population)
    intervals = (interval(rng.choices(population, k=tasks)) for _ in range(runs))
    return sum(low <= true <= high for low, high in intervals) / runs


def coverages(kind, sizes, gains, runs):
    """Return the coverage for every size and gain, at low, middling and high means."""
    return [coverage(kind, *case, runs) for case in product(sizes, (0.1, 0.3, 0.5, 0.9), gains)]
