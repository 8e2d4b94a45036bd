"""A workspace's policy for SDK records, and its verdicts."""

from types import MappingProxyType
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from counterfoil.config.toml import Switch
from counterfoil.records.sdk_batch import SdkFields

Decision = Literal["clean", "breach", "blocked", "redacted"]

_SNAPSHOT_SCHEMA = "foxy-policy-v1"  # the wire format's name for this set of fields
_REASONS = MappingProxyType(
    {
        "clean": "No rule applies.",
        "blocked": "The SDK stopped it.",
        "redacted": "The SDK redacted it.",
        "local_pii_signal": "The SDK saw signs of sensitive data.",
        "token_threshold_exceeded": "It has more tokens than the policy allows.",
    }
)


class Verdict(Struct, frozen=True):
    """A policy's decision on one SDK record, with the rules that the record broke."""

    decision: Decision
    rules: tuple[str, ...] = ()

    def as_json(self) -> dict[str, Any]:
        return {
            "policy_breach": bool(self.rules),
            "reason": " ".join(_REASONS[name] for name in self.rules or [self.decision]),
            "risk_score": 50 + 10 * len(self.rules) if self.rules else 0,
            "decision": self.decision,
            "rules": self.rules,
            "judge_provider": None,
            "judge_model": None,
        }


class Policy(Struct, frozen=True):
    """The settings by which a workspace judges its SDK records."""

    sdk_enforcement: Annotated[
        Literal["observe", "redact", "block"] | None, Meta(description="observe, redact, block or null")
    ] = None
    pii_detection: Switch = True
    max_token_threshold: Annotated[int, Meta(ge=1, le=10_000_000, description="a number from 1 to 10,000,000")] = 50_000
    # These go into each record's snapshot, and change nothing else.
    prompt_injection: Switch = True
    regulated_data_mode: Switch = False
    enforcement_mode: Annotated[Literal["block", "flag", "monitor"], Meta(description="block, flag or monitor")] = (
        "flag"
    )
    confidence_threshold: Annotated[Literal["high", "balanced", "low"], Meta(description="high, balanced or low")] = (
        "balanced"
    )
    notify_on_breach: Annotated[
        Literal["immediate", "digest", "none"], Meta(description="immediate, digest or none")
    ] = "immediate"

    def snapshot(self) -> dict[str, Any]:
        fields = {name: value for name, value in asdict(self).items() if name != "sdk_enforcement"}
        return {"schema": _SNAPSHOT_SCHEMA, **fields}

    def evaluate(self, sent: SdkFields) -> Verdict:
        """Judge a record. What the SDK blocked or redacted never reached a model or a user, so it is not a breach."""
        match sent["event_type"]:
            case "blocked" | "response_blocked":
                return Verdict("blocked")
            case "redacted":
                return Verdict("redacted")
        rules: tuple[str, ...] = ()
        if self.pii_detection and sent["pii_signals"]:
            rules += ("local_pii_signal",)
        if sent["token_count"] > self.max_token_threshold:
            rules += ("token_threshold_exceeded",)
        return Verdict("breach" if rules else "clean", rules)
