"""Runs a tag's rules over prompts, answers and streams."""

from collections.abc import Callable

from counterfoil_sdk.rules.findings import NOTHING, Findings
from counterfoil_sdk.rules.group import RuleGroup
from counterfoil_sdk.rules.injection import INJECTION
from counterfoil_sdk.rules.pattern import CONTEXT
from counterfoil_sdk.rules.personal import PERSONAL
from counterfoil_sdk.rules.presidio import Presidio
from counterfoil_sdk.rules.ruleset import answer_families, prompt_families
from counterfoil_sdk.rules.text import Text

CARRIED = 256
CLASSIFIED = Findings(("injection.classifier",), ("prompt_injection",))


class Scanner:
    """Safe to share between threads. Nothing is compiled or loaded until a text needs it."""

    def __init__(
        self, *, presidio_model: str | None = None, injection_classifier: Callable[[str], bool] | None = None
    ) -> None:
        self._presidio = Presidio(presidio_model) if presidio_model else None
        self._classifier = injection_classifier

    def prompt(self, text: str, tag: str) -> Findings:
        """The prompt rules that the text hits. What the user's classifier raises is passed on."""
        found = _scan(Text(_without_markers(text)), prompt_families(tag))
        return found | CLASSIFIED if self._classifier and self._classifier(text) else found

    def redact(self, text: str, tag: str) -> str:
        """Replaces each match by [REDACTED:label]. Matches that overlap become one, named after the first."""
        views = Text(_without_markers(text))
        spans = [span for family in prompt_families(tag).values() for span in family.spans(views)]
        pieces, done = [], 0
        for begin, end, rule in sorted(spans, key=lambda span: (span[0], span[2] in _GENERAL, -span[1], span[2])):
            if begin >= done:
                pieces += [text[done:begin], _marker(rule)]
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def answer(self, text: str, tag: str) -> Findings:
        """The answer rules that the text hits."""
        return _scan(Text(text), answer_families(tag))

    def stream(self, tag: str) -> "StreamScan":
        """Starts the scan of one streamed answer."""
        return StreamScan(tag)

    def pii_signals(self, text: str) -> tuple[str, ...]:
        """The kinds of personal data in the text, whatever the tag and mode."""
        kinds = PERSONAL.rules_in(Text(text))
        return tuple(sorted(kinds | self._presidio.kinds(text) if self._presidio else kinds))


class StreamScan:
    """Scans each chunk together with the end of what came before."""

    def __init__(self, tag: str) -> None:
        self._families = answer_families(tag)
        self._tail = ""

    def feed(self, chunk: str) -> Findings:
        """What the answer rules find now. A later chunk may report the same again."""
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


# These yield their label to a rule that knows whose secret it is.
_GENERAL = ("assigned_secret", "bearer_token", "url_password")
_INJECTION_MARKERS = {_marker(pattern.rule) for pattern in INJECTION.patterns}


def _without_markers(text: str) -> str:
    """Blanks our own markers, or [REDACTED:reveal_system_prompt] would hit the rule that it is named after."""
    if "[REDACTED:" in text:
        for marker in _INJECTION_MARKERS:
            text = text.replace(marker, " " * len(marker))
    return text
