"""What credentials look like in text.

A pattern is tried only where its start stands, which a plain search finds many times faster than a pattern could.
A pattern that fails must do so within a bounded distance, so that masking takes linear time.
"""

import re
from typing import NamedTuple


class Shape(NamedTuple):
    start: str  # in lower case
    pattern: re.Pattern[bytes]  # its first group is the secret
    is_password: bool = False


# Also after a lone minus sign, an escape, or a terminal's colour code.
_WORD_START = rb"(?:(?<!\w)(?<![\w-]-)|(?<=\\[nrt])|(?<=\[m)|(?<=[\[;]\dm)|(?<=[\[;]\d\dm))"


def _key(start: str, pattern: bytes) -> Shape:
    return Shape(start, re.compile(_WORD_START + rb"(" + pattern + rb")"))


# Prose and code have words such as "sk-learn-compatible-estimator", and those have neither digits nor capitals.
_RANDOM = rb"(?=[a-z_-]{0,64}+[A-Z0-9]|[\w-]{32})"

SHAPES = (
    _key("sk-", rb"sk-" + _RANDOM + rb"[\w-]{16,}"),  # OpenAI, Anthropic, OpenRouter, and our own
    _key("login-", rb"login-[0-9a-f]{64}"),
    _key("counterfoil-secret-", rb"counterfoil-secret-\d+-[0-9a-f]{64}"),
    _key("sk_", rb"sk_(?:live|test)_\w{16,}"),  # Stripe
    _key("rk_", rb"rk_(?:live|test)_\w{16,}"),
    _key("whsec_", rb"whsec_[\w+/=]{16,}"),
    _key("akia", rb"AKIA[A-Z0-9]{16}\b"),  # AWS
    _key("asia", rb"ASIA[A-Z0-9]{16}\b"),
    *(_key(f"gh{kind}_", rb"gh._[A-Za-z0-9]{20,}") for kind in "pousr"),  # GitHub
    _key("github_pat_", rb"github_pat_\w{20,}"),
    _key("glpat-", rb"glpat-[\w-]{20,}"),  # GitLab
    _key("xox", rb"xox[a-z]-[\w-]{10,}"),  # Slack
    _key("aiza", rb"AIza[\w-]{30,}"),  # Google
    _key("ya29.", rb"ya29\.[\w.-]{20,}"),
    _key("hf_", rb"hf_[A-Za-z0-9]{30,}"),  # Hugging Face
    _key("xai-", rb"xai-[A-Za-z0-9]{30,}"),
    _key("gsk_", rb"gsk_[A-Za-z0-9]{30,}"),  # Groq
    _key("npm_", rb"npm_[A-Za-z0-9]{30,}"),
    _key("pypi-", rb"pypi-AgE[\w-]{30,}"),
    _key("eyj", rb"eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*"),  # a JSON Web Token
    Shape("bearer ", re.compile(rb"[Bb](?:earer|EARER) {1,4}" + _RANDOM + rb"([\w.~+/=-]{16,})")),
    Shape("signature", re.compile(rb"(?:(?<=[?&])|(?<=[Zzg]-))[Ss]ignature=([\w%+/=-]{16,})")),  # a signed URL
    Shape("sig=", re.compile(rb"(?<=[?&])sig=([\w%+/=-]{16,})")),
    Shape("key=", re.compile(rb"(?<=[?&])key=([\w%-]{16,})")),
    *(
        Shape(flag, re.compile(rb" --?u(?:ser)? [\"']?[^\s:]{1,64}:(?![$\d]+\b)([^\s\"'\\]+)"), is_password=True)
        for flag in (" -u ", " --user ")  # of curl
    ),
    Shape("://", re.compile(rb"://[^\s/:@\"]{0,128}+:([^\s/\"?#]{1,256})@"), is_password=True),
    Shape(
        "private key",
        re.compile(
            rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[nr]){0,8}+(?=[^-]{0,40}-?(?:[A-Za-z0-9+/]{24}|Proc-Type|Version:))"
            rb"((?:[^-]|-(?!----))++(?=-----+END)|(?:[^-\"]|-(?!-))++)"  # to its end line, unless that was cut off
        ),
        is_password=True,
    ),
)
