"""The hash chains of the audit log and of each workspace's SDK records.

Their algorithms are fixed, so that others can recompute them from the API's rows or from an export.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec

from counterfoil.core.text import canonical
from counterfoil.ledger.errors import Tampered

AUDIT_GENESIS = "GENESIS"
AUDIT_FIELDS = (
    *("user_identity", "user_id", "client_ip", "user_agent", "session_id", "auth_method", "api_key_name"),
    *("server_hostname", "service_name", "timestamp", "endpoint", "method", "status_code", "response_time_ms"),
    *("ttft_ms", "event_type", "action_category", "resource_type", "resource_id", "outcome", "error_message"),
    *("model", "provider", "cost_usd", "prompt_tokens", "completion_tokens", "total_tokens"),
    *("cache_creation_input_tokens", "cache_read_input_tokens", "cached_prompt_tokens", "cache_savings_usd"),
    *("request_headers", "request_body", "response_headers", "response_body"),
)

SDK_VERSION = 5
SDK_GENESIS = "0" * 64
SDK_FIELDS = (
    *("org_id", "event_id", "client_id", "client_seq", "event_type", "commitment_alg", "prompt_hash", "response_hash"),
    *("token_count", "policy_tag", "agent", "pii_signals", "event_metadata", "occurred_at", "seq", "chain_version"),
    "verdict_hash",
)

Link = dict[str, Any]  # those fields, with `local_verdict`, `prev_hash` and `chain_hash`


def content_hash(row: Mapping[str, object]) -> str:
    return sha256(msgspec.json.encode({name: row[name] for name in AUDIT_FIELDS}, order="sorted")).hexdigest()


def link_hash(sequence: int, content: str, previous: str) -> str:
    return sha256(f"{sequence}:{content}:{previous}".encode()).hexdigest()


def digest(value: object) -> str:
    return sha256(canonical(value)).hexdigest()


def chain_hash(link: Mapping[str, object], previous: str) -> str:
    event = dict(zip(SDK_FIELDS, map(link.get, SDK_FIELDS), strict=True))
    return sha256(canonical(event) + previous.encode()).hexdigest()


class BrokenChain(Tampered):
    """A chain of SDK records fails verification at record `seq`."""

    def __init__(self, seq: int, problem: str) -> None:
        super().__init__(f"Record {seq} {problem}.")
        self.seq = seq


@dataclass
class ChainHead:
    """The sequence number and the hash of the last record of a chain."""

    seq: int = 0
    hash: str = SDK_GENESIS

    def extend(self, fields: Mapping[str, object]) -> Link:
        link = {**fields, "seq": self.seq + 1, "chain_version": SDK_VERSION, "prev_hash": self.hash}
        self.seq, self.hash = self.seq + 1, chain_hash(link, self.hash)
        return link | {"chain_hash": self.hash}

    def follow(self, link: Link) -> None:
        """Advance to `link`. Raise `BrokenChain` unless it is the valid next record."""
        seq = self.seq + 1
        if link.get("seq") != seq:
            raise BrokenChain(seq, "is missing, or out of its place")
        if link.get("prev_hash") != self.hash:
            raise BrokenChain(seq, "does not follow from the one before it")
        if link.get("chain_hash") != chain_hash(link, self.hash):
            raise BrokenChain(seq, "was changed")
        if link.get("local_verdict") is not None and digest(link["local_verdict"]) != link.get("verdict_hash"):
            raise BrokenChain(seq, "has a verdict that was changed")
        self.seq, self.hash = seq, link["chain_hash"]
