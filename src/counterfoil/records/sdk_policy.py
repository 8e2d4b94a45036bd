"""A workspace's policy for SDK records, and the verdict that it gives on one."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from counterfoil.config.logging_settings import Switch
from counterfoil.records.sdk_batch import Sent

Decision = Literal["clean", "breach", "blocked", "redacted"]

_SNAPSHOT_SCHEMA = "foxy-policy-v1"  # the wire format's name for this set of fields


class Policy(Struct, frozen=True):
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

    def verdict_on(self, sent: Sent) -> dict[str, Any]:
        """What the SDK stopped or redacted never reached a model or a user, and so is no breach."""
        match sent["event_type"]:
            case "blocked" | "response_blocked":
                return _verdict("blocked", "The SDK stopped it.", [])
            case "redacted":
                return _verdict("redacted", "The SDK redacted it.", [])
        broken = {}
        if self.pii_detection and sent["pii_signals"]:
            broken["local_pii_signal"] = "The SDK saw signs of sensitive data."
        if sent["token_count"] > self.max_token_threshold:
            broken["token_threshold_exceeded"] = "It has more tokens than the policy allows."
        return _verdict("breach" if broken else "clean", " ".join(broken.values()) or "No rule applies.", list(broken))


def _verdict(decision: Decision, reason: str, rules: list[str]) -> dict[str, Any]:
    return {
        "policy_breach": bool(rules),
        "reason": reason,
        "risk_score": 50 + 10 * len(rules) if rules else 0,
        "decision": decision,
        "rules": rules,
        "judge_provider": None,
        "judge_model": None,
    }
