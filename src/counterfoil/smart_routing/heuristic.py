"""Guesses how hard a request is from the look of its opening. Each signal adds points, and none quotes the text."""

import math
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from counterfoil.smart_routing.opening import PromptFeatures, shortened

Tier = Literal["SIMPLE", "MEDIUM", "COMPLEX"]
TIERS: tuple[Tier, ...] = get_args(Tier)

_BOUNDS = (0.33, 0.67)
_BASE = 0.1
_MAX_READ = 2000  # characters


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_HARD = _words("""
    prove proof theorem lemma derive derivation rigorous rigorously invariant asymptotic architect architecture design
    redesign refactor debug diagnose investigate optimize optimise concurrency concurrent deadlock race distributed
    consensus scalable scalability migrate migration tradeoff trade-off algorithm vulnerability correctness
""")
_WORK = _words("""
    write implement build create fix explain compare analyze analyse review evaluate plan solve calculate draft why
""")
_TECHNICAL = _words("""
    code function class script bug test api database query sql regex compiler python javascript typescript rust java
""")
_LIGHT = _words("hi hello thanks translate summarize summarise classify extract rephrase reformat spell define typo")

_WORD = re.compile(r"[a-z][a-z-]+")
_CODE = re.compile(r"```|Traceback \(most|[;{}]\n|\n\s{0,16}(?:def|class|import|fn|func) ")
_MATHS = re.compile(r"\\(?:frac|sum|int|sqrt|begin)|[∑∫√≤≥∀∃]|\^[\d({]")
_STEP = re.compile(r"\n {0,8}(?:\d{1,2}[.)]|[-*]) |\?\s")


class Assessment(NamedTuple):
    complexity: float
    confidence: float  # a score, and no probability
    signals: Mapping[str, float]

    @property
    def tier(self) -> Tier:
        return TIERS[sum(self.complexity >= bound for bound in _BOUNDS)]


def assess(opening: PromptFeatures) -> Assessment:
    text = shortened("\n".join(opening.asked), _MAX_READ)
    points = _of_text(text, opening) | _of_request(opening)
    signals = {name: rounded for name, value in points.items() if (rounded := round(value, 2))}
    complexity = round(min(max(_BASE + sum(signals.values()), 0), 1), 2)
    return Assessment(complexity, _confidence(complexity, signals, text), signals)


def _of_text(text: str, opening: PromptFeatures) -> dict[str, float]:
    words = set(_WORD.findall(text.lower()))
    words |= {word.removesuffix("s") for word in words}
    hard, length = len(words & _HARD), sum(map(len, opening.asked))
    return {
        "length": min(0.06 * math.log2(1 + length / 200), 0.3),
        "hard_words": min(0.24 * hard, 0.6),
        "work_words": 0.18 * bool(words & _WORK),
        "technical_words": 0.08 * bool(words & _TECHNICAL),
        "light_words": -0.1 * bool(words & _LIGHT and not hard and not opening.tools),  # an agent's work may follow
        "code": 0.15 * bool(_CODE.search(text)),
        "maths": 0.15 * bool(_MATHS.search(text)),
        "several_steps": 0.1 * (len(_STEP.findall(f"\n{text}\n")) >= 3),
    }


def _of_request(opening: PromptFeatures) -> dict[str, float]:
    return {
        "tools": 0.35 if opening.tools >= 8 else 0.25 if opening.tools else 0,
        "reasoning_effort": 0.35 if opening.effort in ("high", "xhigh", "max") else 0.15 * (opening.effort == "medium"),
        "attachments": 0.1 * bool(opening.attachments),
        "output_schema": 0.05 * opening.wants_schema,
    }


def _confidence(complexity: float, signals: Mapping[str, float], text: str) -> float:
    """Lower near a bound, where signals disagree, and for text that the English word lists cannot read."""
    confidence = min(0.5 + 2.5 * min(abs(complexity - bound) for bound in _BOUNDS), 0.95)
    if "light_words" in signals and complexity >= _BOUNDS[0]:
        confidence *= 0.8
    if len(text.encode("ascii", "ignore")) <= 0.7 * len(text):
        confidence *= 0.5
    return round(confidence, 2)
