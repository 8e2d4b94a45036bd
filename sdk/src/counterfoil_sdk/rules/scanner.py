"""Runs a policy tag's rules over prompts, answers and streams.

The optional Presidio check for personal data downloads nothing, and reports only the kinds that it finds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

from counterfoil_sdk.rules.injection import INJECTION
from counterfoil_sdk.rules.pattern import CONTEXT, RuleGroup, Text
from counterfoil_sdk.rules.ruleset import answer_families, prompt_families
from counterfoil_sdk.rules.sensitive import PERSONAL

CARRIED = 256  # characters of a stream that are scanned again with the next chunk
# When matches overlap, a rule that names the secret's issuer wins over these.
_GENERAL = ("assigned_secret", "bearer_token", "url_password")
# A record's reason comes from the first of these families that matched.
REASONS = {
    "secret": "secret_key",
    "injection": "prompt_injection",
    "markup": "unsafe_markup",
    "sql": "unsafe_sql",
    "url": "unsafe_url",
    "phi": "phi",
    "pii": "pii",
    "scan": "scan_coverage",
}

MIN_SCORE = 0.4
# Nearly every text names one of these, and none is personal by itself.
IMPERSONAL = {"DATE_TIME", "ORGANIZATION", "URL"}
# spaCy's memory grows with the text, and it refuses a million characters.
CHUNK_CHARS = 20_000
OVERLAP = 200


@dataclass(frozen=True)
class Findings:
    """The names of the rules and signals that a scan found, with none of the text. Falsy if empty; `|` merges two."""

    rules: tuple[str, ...] = ()
    signals: tuple[str, ...] = ()

    @property
    def reason(self) -> str | None:
        """The record's `blocked_reason`."""
        families = {rule.removeprefix("response_").partition(".")[0] for rule in self.rules}
        return next((reason for family, reason in REASONS.items() if family in families), None)

    def __bool__(self) -> bool:
        return bool(self.rules or self.signals)

    def __or__(self, other: "Findings") -> "Findings":
        return Findings(tuple(sorted({*self.rules, *other.rules})), tuple(sorted({*self.signals, *other.signals})))


NOTHING = Findings()
UNREADABLE = Findings(("response_scan.unreadable",))
DEGRADED = Findings(("response_scan.degraded",))

CLASSIFIED = Findings(("injection.classifier",), ("prompt_injection",))


class Scanner:
    """Scans and redacts text. It is safe to share between threads, and compiles or loads nothing until needed."""

    def __init__(
        self, *, presidio_model: str | None = None, injection_classifier: Callable[[str], bool] | None = None
    ) -> None:
        self._presidio = Presidio(presidio_model) if presidio_model else None
        self._classifier = injection_classifier

    def prompt(self, text: str, tag: str) -> Findings:
        """Return the prompt rules that a text matches. An error from the user's classifier is passed on."""
        found = _scan(Text(_without_markers(text)), prompt_families(tag))
        return found | CLASSIFIED if self._classifier and self._classifier(text) else found

    def redact(self, text: str, tag: str) -> str:
        """Replace each match with [REDACTED:label]. Overlapping matches become one, named after the first."""
        views = Text(_without_markers(text))
        spans = [span for family in prompt_families(tag).values() for span in family.spans(views)]
        parts, done = [], 0
        for begin, end, rule in sorted(spans, key=lambda span: (span[0], span[2] in _GENERAL, -span[1], span[2])):
            if begin >= done:
                parts += [text[done:begin], _marker(rule)]
            done = max(done, end)
        return "".join([*parts, text[done:]])

    def answer(self, text: str, tag: str) -> Findings:
        """Return the answer rules that a text matches."""
        return _scan(Text(text), answer_families(tag))

    def stream(self, tag: str) -> "StreamScan":
        """Start the scan of one streamed answer."""
        return StreamScan(tag)

    def pii_signals(self, text: str) -> tuple[str, ...]:
        """Return the kinds of personal data in a text, whatever the tag and mode."""
        kinds = PERSONAL.rules_in(Text(text))
        return tuple(sorted(kinds | self._presidio.kinds(text) if self._presidio else kinds))


class StreamScan:
    """Scans each chunk together with the end of what came before."""

    def __init__(self, tag: str) -> None:
        self._families = answer_families(tag)
        self._tail = ""

    def feed(self, chunk: str) -> Findings:
        """Scan the next chunk and return what the answer rules find. A later chunk may report the same again."""
        # More is kept than is scanned again, so that the cut is never taken for the start of a word or number.
        start = max(0, len(self._tail) - CARRIED)
        text = self._tail + chunk
        self._tail = text[-(CARRIED + CONTEXT) :]
        # The last character keeps "DELETE FROM orders" from counting as ended, when " WHERE" may come next.
        return _scan(Text(text + "\0"), self._families, start)


def _scan(text: Text, families: dict[str, RuleGroup], start: int = 0) -> Findings:
    found = NOTHING
    for prefix, family in families.items():
        if rules := family.rules_in(text, start):
            signals = rules if family is PERSONAL else filter(None, [family.signal])
            found |= Findings(tuple(f"{prefix}.{rule}" for rule in rules), tuple(signals))
    return found


def _marker(rule: str) -> str:
    return f"[REDACTED:{rule.removesuffix('_pattern')}]"


_INJECTION_MARKERS = {_marker(pattern.rule) for pattern in INJECTION.patterns}


def _without_markers(text: str) -> str:
    """Blank out redaction markers, or [REDACTED:reveal_system_prompt] would match the rule that it is named after."""
    if "[REDACTED:" in text:
        for marker in _INJECTION_MARKERS:
            text = text.replace(marker, " " * len(marker))
    return text


def load_classifier(spec: str) -> Callable[[str], bool]:
    """Import the user's prompt injection detector from "package.module:function", or raise ValueError."""
    module, _, name = spec.strip().partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        raise ValueError(f"The injection classifier must be written as package.module:function, not {spec!r}.")
    try:
        classifier: Callable[[str], bool] = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"The injection classifier {spec!r} cannot be loaded: {error}.") from error
    if not callable(classifier):
        raise ValueError(f"The injection classifier {spec!r} is not a function.")
    return classifier


class Presidio:
    """Presidio with an English spaCy model, given as an installed package or a directory, and loaded on first use."""

    def __init__(self, model: str) -> None:
        if not find_spec("presidio_analyzer"):
            raise ValueError("Presidio was asked for and is not installed. Install counterfoil-sdk[presidio].")
        if not (Path(model, "config.cfg").is_file() or (model.isidentifier() and find_spec(model))):
            raise ValueError(f"The spaCy model {model!r} is neither an installed package nor a model's directory.")
        self._model = model
        self._lock = Lock()
        self._analyzer: Any = None

    def kinds(self, text: str) -> set[str]:
        """Return the kinds of personal data in a text, such as presidio:person."""
        text = text.encode(errors="replace").decode()  # spaCy refuses lone surrogates.
        with self._lock:
            self._analyzer = self._analyzer or _load(self._model)
            kinds = {
                result.entity_type
                for start in range(0, len(text), CHUNK_CHARS)
                for result in self._analyzer.analyze(text[start : start + CHUNK_CHARS + OVERLAP], language="en")
            }
        return {f"presidio:{kind.lower()}" for kind in kinds - IMPERSONAL}


def _load(model: str) -> Any:
    presidio = import_module("presidio_analyzer")
    engine = import_module("presidio_analyzer.nlp_engine").SpacyNlpEngine([{"lang_code": "en", "model_name": model}])
    # Presidio's own loader would download a model that it cannot find.
    engine.nlp = {"en": import_module("spacy").load(model, exclude=["parser"])}
    analyzer = presidio.AnalyzerEngine(nlp_engine=engine, default_score_threshold=MIN_SCORE)
    # This one downloads the list of public suffixes, and our own rule finds addresses anyway.
    analyzer.registry.remove_recognizer("EmailRecognizer")
    return analyzer
