"""JSON in the one spelling that hashes are made of: sorted keys, no spaces and only ASCII."""

import json

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def canonical(value: object) -> bytes:
    return _encode(value).encode()
