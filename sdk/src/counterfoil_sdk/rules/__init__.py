"""Finds secrets, personal data and prompt injection in text, and reports only which rules matched."""

from counterfoil_sdk.rules.ruleset import RULESET_VERSION, is_known_tag, ruleset_hash
from counterfoil_sdk.rules.scanner import DEGRADED, UNREADABLE, Findings, Scanner, StreamScan, load_classifier

__all__ = [
    "DEGRADED",
    "RULESET_VERSION",
    "UNREADABLE",
    "Findings",
    "Scanner",
    "StreamScan",
    "is_known_tag",
    "load_classifier",
    "ruleset_hash",
]
