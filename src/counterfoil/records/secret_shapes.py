"""What credentials look like in text.

A pattern is tried only where its start stands, which a plain search finds many times faster than a pattern could.
A pattern that fails must do so within a bounded distance, so that masking takes linear time.
"""

import re
from typing import NamedTuple


class Shape(NamedTuple):
    start: bytes  # in lower case
    pattern: re.Pattern[bytes]  # its first group is the secret
    is_password: bool = False


def _key(start: bytes, pattern: bytes) -> Shape:
    return Shape(start, re.compile(rb"(?:(?<![\w-])|(?<=\\[nrt]))(" + pattern + rb")"))


# Prose and code have words such as "sk-learn-compatible-estimator", and those have neither digits nor capitals.
_RANDOM = rb"(?=[a-z_-]{0,64}+[A-Z0-9]|[\w-]{32})"

SHAPES = (
    _key(b"sk-", rb"sk-" + _RANDOM + rb"[\w-]{16,}"),  # OpenAI, Anthropic, OpenRouter, and our own
    _key(b"login-", rb"login-[0-9a-f]{64}"),
    _key(b"sk_", rb"sk_(?:live|test)_\w{16,}"),  # Stripe
    _key(b"rk_", rb"rk_(?:live|test)_\w{16,}"),
    _key(b"whsec_", rb"whsec_[\w+/=]{16,}"),
    _key(b"akia", rb"AKIA[A-Z0-9]{16}\b"),  # AWS
    _key(b"asia", rb"ASIA[A-Z0-9]{16}\b"),
    *(_key(b"gh%c_" % kind, rb"gh._[A-Za-z0-9]{20,}") for kind in b"pousr"),  # GitHub
    _key(b"github_pat_", rb"github_pat_\w{20,}"),
    _key(b"glpat-", rb"glpat-[\w-]{20,}"),  # GitLab
    _key(b"xox", rb"xox[a-z]-[\w-]{10,}"),  # Slack
    _key(b"aiza", rb"AIza[\w-]{30,}"),  # Google
    _key(b"ya29.", rb"ya29\.[\w.-]{20,}"),
    _key(b"hf_", rb"hf_[A-Za-z0-9]{30,}"),  # Hugging Face
    _key(b"xai-", rb"xai-[A-Za-z0-9]{30,}"),
    _key(b"gsk_", rb"gsk_[A-Za-z0-9]{30,}"),  # Groq
    _key(b"npm_", rb"npm_[A-Za-z0-9]{30,}"),
    _key(b"pypi-", rb"pypi-AgE[\w-]{30,}"),
    _key(b"eyj", rb"eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*"),  # a JSON Web Token
    Shape(b"bearer ", re.compile(rb"[Bb](?:earer|EARER) {1,4}" + _RANDOM + rb"([\w.~+/=-]{16,})")),
    Shape(b"signature", re.compile(rb"(?:(?<=[?&])|(?<=[Zzg]-))[Ss]ignature=([\w%+/=-]{16,})")),  # a signed URL
    Shape(b"sig=", re.compile(rb"(?<=[?&])sig=([\w%+/=-]{16,})")),
    Shape(b"key=", re.compile(rb"(?<=[?&])key=([\w%-]{16,})")),
    Shape(b"://", re.compile(rb"://[^\s/:@\"]{0,128}+:([^\s/\"?#]{1,256})@"), is_password=True),
    Shape(
        b"private key",
        re.compile(rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[nr]){0,8}+(?=\S{16}|[\w-]+: )((?:[^-\"]|-(?!-))++)"),
        is_password=True,
    ),
)
