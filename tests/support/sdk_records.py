"""Content-blind records, made without any SDK."""

import uuid


def sent(**fields):
    """A value of ... leaves the field out."""
    usual = {
        "event_id": str(uuid.uuid4()),
        "prompt_hash": "a" * 64,
        "response_hash": "b" * 64,
        "token_count": 7,
        "policy_tag": "default",
    }
    return {name: value for name, value in (usual | fields).items() if value is not ...}
