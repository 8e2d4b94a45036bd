"""Estimates how hard a request is from the start of its conversation, which every later turn repeats."""

import math
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from itertools import islice
from typing import Literal, NamedTuple, get_args

import msgspec

from counterfoil.wire.jsontext import as_object, as_text
from counterfoil.wire.request import ModelRequest, read_value
from counterfoil.wire.transcript import Turn, request_turns

_MAX_MESSAGES = 32
_MAX_PARTS = 64  # of one message
_INSTRUCTION_ROLES = ("system", "developer")
# What agents put into the user's turn by themselves.
_AGENT_PREFIXES = ("<system-reminder>", "<environment_context>", "<user_instructions>", "# AGENTS.md instructions")
_ATTACHMENT = re.compile(r"\([a-z ]{0,20}(image|audio|file|document)[a-z ]{0,20}\)")  # as a transcript names one

_split = msgspec.json.Decoder(list[msgspec.Raw]).decode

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


class PromptFeatures(NamedTuple):
    """What a request contains before the model's first response, in any protocol."""

    user_texts: tuple[str, ...] = ()  # the user's messages, up to the first response
    attachments: int = 0
    tools: int = 0
    effort: str = ""  # of reasoning, as the request names it
    wants_schema: bool = False
    digest: bytes = b""  # of all the text before the first response
    response_digest: bytes | None = None  # None on a first turn


def read_features(request: ModelRequest) -> PromptFeatures:
    """Read the features of a request. Messages after the first response are never decoded."""
    digest, response_digest, attachments = sha256(), None, 0
    user_texts: list[str] = []
    for name in ("system", "instructions"):
        digest.update(_encode_turns(_turns(request.get(name))))
    has_begun = False
    for message, is_last in _messages(request):
        turns = [turn for turn in _turns(message) if turn.speaker != "reasoning"]  # clients drop that later
        if all(turn.speaker in _INSTRUCTION_ROLES for turn in turns):
            digest.update(_encode_turns(turns))
        elif all(turn.speaker == "user" for turn in turns):
            digest.update(_encode_turns(turns))
            texts = [turn.text for turn in turns if not _ATTACHMENT.fullmatch(turn.text)]
            has_begun, attachments = True, attachments + len(turns) - len(texts)
            user_texts.append("\n".join(text for text in texts if not text[:100].lstrip().startswith(_AGENT_PREFIXES)))
        elif has_begun and not is_last:  # or else it is a greeting, or a prefill
            response_digest = sha256(_encode_turns(turns)).digest()
            break
    return PromptFeatures(
        tuple(filter(None, user_texts)),
        attachments,
        len(_elements(request, "tools")),
        _effort(request),
        _wants_schema(request),
        digest.digest(),
        response_digest,
    )


def shorten(text: str, limit: int) -> str:
    """Cut out the middle, since a question comes before or after the material that it is about."""
    gap = " [...] "
    if len(text) <= limit:
        return text
    kept = max(limit - len(gap), 2) // 2
    return text[:kept] + gap + text[-kept:]


def _messages(request: ModelRequest) -> Iterator[tuple[object, bool]]:
    messages = _elements(request, "messages" if "messages" in request.members else "input")
    for position, message in enumerate(messages[:_MAX_MESSAGES], 1):
        yield read_value(message) if isinstance(message, msgspec.Raw) else message, position == len(messages)


def _elements(request: ModelRequest, name: str) -> list[object]:
    if name not in request.members:
        return []
    try:
        return list(_split(request.members[name]))
    except (msgspec.DecodeError, RecursionError):  # not a list, or one that needs a lenient parser
        value = request.get(name)
        return value if isinstance(value, list) else [value] if value else []


def _turns(content: object) -> list[Turn]:
    return list(islice(request_turns({"messages": content}), _MAX_PARTS))


def _encode_turns(turns: list[Turn]) -> bytes:
    """Return the text of the turns without cache markers, which move from turn to turn."""
    return "".join(f"{turn.call_id or turn.text}\0" for turn in turns).encode(errors="replace")


def _effort(request: ModelRequest) -> str:
    named = [as_object(request.get(name)).get("effort") for name in ("reasoning", "output_config")]
    thinks = as_object(request.get("thinking")).get("type") in ("enabled", "adaptive")
    return next(filter(None, map(as_text, [request.get("reasoning_effort"), *named])), "medium" if thinks else "")


def _wants_schema(request: ModelRequest) -> bool:
    formats = [as_object(request.get(name)).get("format") for name in ("text", "output_config")]
    return any(as_object(each).get("type") == "json_schema" for each in (request.get("response_format"), *formats))


class Assessment(NamedTuple):
    """A request's complexity from 0 to 1, with the points that each signal added. No signal quotes the text."""

    complexity: float
    confidence: float  # a score, not a probability
    signals: Mapping[str, float]

    @property
    def tier(self) -> Tier:
        return TIERS[sum(self.complexity >= bound for bound in _BOUNDS)]


def assess(features: PromptFeatures) -> Assessment:
    text = shorten("\n".join(features.user_texts), _MAX_READ)
    points = _text_signals(text, features) | _request_signals(features)
    signals = {name: rounded for name, value in points.items() if (rounded := round(value, 2))}
    complexity = round(min(max(_BASE + sum(signals.values()), 0), 1), 2)
    return Assessment(complexity, _confidence(complexity, signals, text), signals)


def _text_signals(text: str, features: PromptFeatures) -> dict[str, float]:
    words = set(_WORD.findall(text.lower()))
    words |= {word.removesuffix("s") for word in words}
    hard, length = len(words & _HARD), sum(map(len, features.user_texts))
    return {
        "length": min(0.06 * math.log2(1 + length / 200), 0.3),
        "hard_words": min(0.24 * hard, 0.6),
        "work_words": 0.18 * bool(words & _WORK),
        "technical_words": 0.08 * bool(words & _TECHNICAL),
        "light_words": -0.1 * bool(words & _LIGHT and not hard and not features.tools),  # an agent's work may follow
        "code": 0.15 * bool(_CODE.search(text)),
        "maths": 0.15 * bool(_MATHS.search(text)),
        "several_steps": 0.1 * (len(_STEP.findall(f"\n{text}\n")) >= 3),
    }


def _request_signals(features: PromptFeatures) -> dict[str, float]:
    return {
        "tools": 0.35 if features.tools >= 8 else 0.25 if features.tools else 0,
        "reasoning_effort": 0.35
        if features.effort in ("high", "xhigh", "max")
        else 0.15 * (features.effort == "medium"),
        "attachments": 0.1 * bool(features.attachments),
        "output_schema": 0.05 * features.wants_schema,
    }


def _confidence(complexity: float, signals: Mapping[str, float], text: str) -> float:
    """Score lower near a tier's bound, when signals disagree, and for text that is not in English."""
    confidence = min(0.5 + 2.5 * min(abs(complexity - bound) for bound in _BOUNDS), 0.95)
    if "light_words" in signals and complexity >= _BOUNDS[0]:
        confidence *= 0.8
    if len(text.encode("ascii", "ignore")) <= 0.7 * len(text):
        confidence *= 0.5
    return round(confidence, 2)
