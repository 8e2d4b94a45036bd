"""Selects the rules for each policy tag, and defines the version and hash that identify them in a record."""

import hashlib
import json
from functools import cache

from counterfoil_sdk.fields import normalize_tag
from counterfoil_sdk.rules.answers import MARKUP, SQL, URL
from counterfoil_sdk.rules.injection import INJECTION
from counterfoil_sdk.rules.pattern import CONTEXT, LOOK_ALIKES, TYPOGRAPHY, RuleGroup
from counterfoil_sdk.rules.sensitive import CARD_LENGTHS, CREDENTIALS, PERSONAL, PLACEHOLDER

RULESET_VERSION = "counterfoil-2026.12.1"

# The name under which a tag reports personal data, if it looks for any.
TAGS = {"default": None, "soc2": None, "hipaa": "phi", "hipaa_basic": "phi", "gdpr": "pii", "gdpr_basic": "pii"}
PROMPT_FAMILIES = {"secret": CREDENTIALS, "injection": INJECTION}
ANSWER_FAMILIES = {"response_secret": CREDENTIALS, "response_markup": MARKUP, "response_sql": SQL, "response_url": URL}


def is_known_tag(tag: str) -> bool:
    """Return whether a policy tag is known. An unknown tag runs the same rules as `default`."""
    return normalize_tag(tag) in TAGS


def prompt_families(tag: str) -> dict[str, RuleGroup]:
    """Return the rule groups that run on a prompt, by the prefix of their rules' names."""
    personal = TAGS.get(normalize_tag(tag))
    return PROMPT_FAMILIES | {personal: PERSONAL} if personal else PROMPT_FAMILIES


def answer_families(tag: str) -> dict[str, RuleGroup]:
    """Return the rule groups that run on an answer, by the prefix of their rules' names."""
    personal = TAGS.get(normalize_tag(tag))
    return ANSWER_FAMILIES | {f"response_{personal}": PERSONAL} if personal else ANSWER_FAMILIES


@cache
def ruleset_hash() -> str:
    """Return the SHA-256 of the rules' definitions as canonical JSON."""
    families = PROMPT_FAMILIES | ANSWER_FAMILIES | {"personal": PERSONAL}
    definitions = {
        "patterns": {name: [each.definition() for each in family.patterns] for name, family in families.items()},
        "tags": TAGS,
        "context": CONTEXT,
        "look_alikes": LOOK_ALIKES,
        "typography": TYPOGRAPHY,
        "placeholder": PLACEHOLDER,
        "cards": list(CARD_LENGTHS.items()),
    }
    return hashlib.sha256(json.dumps(definitions, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
