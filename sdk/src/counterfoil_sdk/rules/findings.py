"""What a scan found: names of rules and signals, and nothing of the text."""

from dataclasses import dataclass

# The first family that was found gives a record its reason.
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


@dataclass(frozen=True)
class Findings:
    """Falsy when empty. `a | b` holds what either holds, sorted."""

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
