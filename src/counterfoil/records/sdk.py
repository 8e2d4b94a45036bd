"""Validates a batch of records from an SDK, and gives each a verdict under its workspace's policy.

The records hold hashes, and no prompts or responses. Clients react to the words "unsupported fields: KEY" by resending
without that key, so that wording is fixed.
"""

import re
from collections.abc import Collection
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Annotated, Any, Literal, get_args, get_type_hints
from uuid import UUID

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from counterfoil.config.toml import Switch
from counterfoil.core.errors import HttpError

MAX_BYTES = 2 << 20
SERVER_KEYS = frozenset({"client_seq_gap", "policy_snapshot", "policy_snapshot_hash"})
METADATA_KEYS = frozenset(
    {
        *("request_id", "trace_id", "session_id", "provider", "model", "id", "usage", "choice_count", "tool_names"),
        *("retrieval_refs", "decision", "blocked_reason", "policy_rules", "ruleset_version", "ruleset_hash"),
        *("policy_tag_raw", "system_id", "client_seq_gap"),
    }
)
UUID_TEXT = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MAX_VALUE, _MAX_ITEMS = 256, 64
_RAW_TAG = re.compile(r"[A-Za-z0-9 _-]{1,64}")
_ERROR_PATH = re.compile(r"`\$\[(\d+)\](?:\.(\w+))?")
_MISSING = re.compile(r"missing required field `(\w+)`")

_Hash = Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]
_Word = Annotated[str, Meta(pattern=r"\A[a-z0-9_]{1,32}\Z")]
_Signals = Annotated[list[Annotated[str, Meta(max_length=_MAX_VALUE)]], Meta(max_length=1024)]
_WORD = Meta(description="1 to 32 of a-z, 0-9 and _")
_HASH = Meta(description="64 hex digits")

SdkFields = dict[str, Any]  # the same fields, as they are stored

Decision = Literal["clean", "breach", "blocked", "redacted"]

_SNAPSHOT_ONLY = (
    "prompt_injection",
    "regulated_data_mode",
    "enforcement_mode",
    "confidence_threshold",
    "notify_on_breach",
)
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


class Submitted(Struct, gc=False):
    prompt_hash: Annotated[_Hash, _HASH]
    response_hash: Annotated[_Hash, _HASH]
    token_count: Annotated[int, Meta(ge=0, le=10_000_000, description="a whole number from 0 to 10,000,000")]
    policy_tag: Annotated[_Word, _WORD]
    event_id: Annotated[UUID | None, Meta(description="a UUID")] = None
    client_id: Annotated[
        Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")] | None,
        Meta(description="1 to 128 of A-Z, a-z, 0-9 and _.:-"),
    ] = None
    client_seq: Annotated[
        Annotated[int, Meta(ge=1, le=2**63 - 1)] | None, Meta(description="a whole number from 1 up")
    ] = None
    event_type: Annotated[_Word, _WORD] = "interaction"
    commitment_alg: Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,32}\Z", description="1 to 32 of a-z, 0-9 and -")] = (
        "sha256-legacy"
    )
    agent: Annotated[
        Annotated[str, Meta(pattern=r"\A[A-Za-z0-9 _.:/()+-]{1,128}\Z")] | None,
        Meta(description="1 to 128 of letters, digits, spaces and _.-:/()+"),
    ] = None
    pii_signals: Annotated[_Signals | None, Meta(description="a list of up to 1,024 texts of up to 256 characters")] = (
        None
    )
    event_metadata: Annotated[dict[str, Any] | None, Meta(description="an object")] = None
    occurred_at: Annotated[datetime | None, Meta(description="an ISO time, such as 2026-01-31T09:00:00Z")] = None


_decode = msgspec.json.Decoder(list[Submitted]).decode
_decode_names = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


def read_batch(body: bytes) -> list[SdkFields]:
    """Parse a request body into the fields to store. Raise `HttpError` 422 at the first invalid record."""
    try:
        batch = _decode(body.removeprefix("\ufeff".encode()))
        return [_as_stored(index, submitted) for index, submitted in enumerate(batch)]
    except msgspec.ValidationError as error:
        raise _validation_error(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise HttpError(422, "invalid_json", "The request body is not valid JSON in UTF-8.") from None
    except RecursionError:
        raise HttpError(422, "invalid_json", "The request body is nested too deeply.") from None


def unknown_fields(body: bytes) -> list[str]:
    """Return the names in a valid batch that are not fields of a record. The wire format does not allow a refusal."""
    names = set[str]().union(*_decode_names(body.removeprefix("\ufeff".encode()).decode(errors="replace")))
    return sorted(name[:64] for name in names.difference(Submitted.__struct_fields__))[:_MAX_ITEMS]


def is_resend(sent: SdkFields, stored: SdkFields) -> bool:
    """Return whether `sent` repeats a stored record. The client may have dropped the raw tag in between."""

    def own_metadata(record: SdkFields) -> SdkFields:
        metadata = record["event_metadata"] or {}
        return {key: metadata[key] for key in metadata.keys() - SERVER_KEYS - {"policy_tag_raw"}}

    differing = {name for name in sent if sent[name] != stored[name]}
    return differing <= {"event_metadata"} and own_metadata(sent) == own_metadata(stored)


def unsupported(index: int, key: str, reason: str) -> HttpError:
    message = f"`[{index}].event_metadata` has unsupported fields: {key} ({reason})."
    return HttpError(422, "invalid_record", message, param=f"[{index}].event_metadata")


def _as_stored(index: int, submitted: Submitted) -> SdkFields:
    if submitted.event_metadata:
        _check_metadata(index, submitted.event_metadata, submitted.policy_tag)
    try:
        moment = submitted.occurred_at
        occurred_at = moment and moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()
    except OverflowError:
        raise _bad_field(index, "occurred_at", "must be") from None
    return msgspec.structs.asdict(submitted) | {
        "event_id": submitted.event_id and str(submitted.event_id),
        "prompt_hash": submitted.prompt_hash.lower(),
        "response_hash": submitted.response_hash.lower(),
        "occurred_at": occurred_at,
    }


def _check_metadata(index: int, metadata: dict[str, Any], policy_tag: str) -> None:
    for key, value in metadata.items():
        if key not in METADATA_KEYS:
            raise unsupported(index, key[:64], "it is not one of the keys that are allowed")
        items = value if isinstance(value, list) else [value]
        if len(items) > _MAX_ITEMS or any(len(str(item)) > _MAX_VALUE for item in items):
            limits = f"a value may have {_MAX_VALUE} characters, and a list {_MAX_ITEMS} of those"
            raise unsupported(index, key, limits)
    if "policy_tag_raw" in metadata and not _is_spelling_of(metadata["policy_tag_raw"], policy_tag):
        raise unsupported(index, "policy_tag_raw", "it must be a spelling of `policy_tag`")
    if "system_id" in metadata and not UUID_TEXT.fullmatch(str(metadata["system_id"])):
        raise unsupported(index, "system_id", "it must be a UUID in lower case, or be left out")


def _is_spelling_of(raw: object, policy_tag: str) -> bool:
    is_valid = isinstance(raw, str) and _RAW_TAG.fullmatch(raw)
    return bool(is_valid) and re.sub("[ -]", "_", str(raw).strip().lower()) == policy_tag


def _validation_error(message: str) -> HttpError:
    """Restate msgspec's message without quoting any value."""
    if not (found := _ERROR_PATH.search(message)):
        return HttpError(422, "invalid_request", "The request body must be a JSON list of records.")
    index, field = int(found[1]), found[2]
    if missing := _MISSING.search(message):
        return _bad_field(index, missing[1], "is missing. It must be")
    if field:
        return _bad_field(index, field, "must be")
    return HttpError(422, "invalid_record", f"`[{index}]` must be an object.", param=f"[{index}]")


def _bad_field(index: int, field: str, verb: str) -> HttpError:
    rule = get_args(get_type_hints(Submitted, include_extras=True)[field])[-1].description
    return HttpError(422, "invalid_record", f"`[{index}].{field}` {verb} {rule}.", param=f"[{index}].{field}")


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

    @staticmethod
    def warnings(names: Collection[str]) -> list[str]:
        """Return a sentence for each of these fields that has no effect."""
        return [
            f"`{name}` has no effect. It is only stored in each record's policy snapshot."
            for name in _SNAPSHOT_ONLY
            if name in names
        ]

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
