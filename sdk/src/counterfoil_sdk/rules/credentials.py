"""Keys, tokens and passwords."""

import re

from counterfoil_sdk.rules.family import Family
from counterfoil_sdk.rules.pattern import Pattern, word

PLACEHOLDER = r"xxxx|0000000|\*\*\*|\.\.\.|example|your[_-]|placeholder|changeme|redacted"
STOCK_PASSWORD = r"(?:my|your|db)?[_-]?(?:pass|password|passwd|pwd|secret|token)"


def is_filled_in(secret: str) -> bool:
    """Not the stand-in that documentation shows."""
    return not re.search(PLACEHOLDER, secret, re.IGNORECASE)


def is_generated(secret: str) -> bool:
    """Mixes letters with digits, or both cases, as a name like sk-learn-compatible-estimator does not."""
    kinds = sum(any(map(kind, secret[4:])) for kind in (str.islower, str.isupper, str.isdigit))
    return kinds > 1 and is_filled_in(secret)


def has_digits(secret: str) -> bool:
    """Where no prefix marks a secret, digits tell it from the name of a variable."""
    return any(map(str.isdigit, secret)) and is_generated(secret)


def token(rule: str, prefix: str, rest: str, *clues: str) -> Pattern:
    """A key that its issuer marks with a prefix."""
    return Pattern(rule, word(prefix) + rest, clues or (prefix.lower(),), check=is_generated)


def at_least(count: int, characters: str = r"[\w-]") -> str:
    """A run of any length. Its open end comes last and cannot fail, so nothing is read twice."""
    return f"{characters}{{{count}}}{characters}*+"


ALNUM = "[A-Za-z0-9]"
ASSIGNED = r"""["']?[ \t]{0,4}+[:=][ \t]{0,4}+["']?"""

CREDENTIALS = Family(
    (
        token("openai_key", "sk-", rf"(?:(?:proj|svcacct|admin)-[\w-]{{20}}|(?!ant-){ALNUM}{{20}})[\w-]*+"),
        token("anthropic_key", "sk-ant-", at_least(24), "sk-"),
        token("openrouter_key", "sk-or-", at_least(32), "sk-"),
        token("aws_access_key", "A", r"[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])", "akia", "asia"),
        Pattern(
            "aws_secret_key",
            rf"secret_?access_?key{ASSIGNED}(?P<hit>[a-z0-9/+]{{40}})(?![a-z0-9/+])",
            ("_key", "accesskey"),
            view="lower",
            check=is_filled_in,
        ),
        token("github_token", "gh", rf"[pousr]_{at_least(36, ALNUM)}", "ghp_", "gho_", "ghu_", "ghs_", "ghr_"),
        token("github_token", "github_pat_", at_least(40)),
        token("gitlab_token", "glpat-", at_least(20)),
        token("slack_token", "xox", rf"[abeprs]-[0-9]{at_least(20)}"),
        token("slack_token", r"hooks\.slack\.com/services/", at_least(40, r"[\w/]"), "/services/"),
        token("google_api_key", "AIza", r"[\w-]{35}(?![\w-])"),
        token("stripe_key", "[sr]k_", rf"(?:live|test)_{at_least(20, ALNUM)}", "k_live_", "k_test_"),
        token("stripe_key", "whsec_", at_least(24, ALNUM)),
        token("huggingface_token", "hf_", at_least(30, ALNUM)),
        token("npm_token", "npm_", at_least(36, ALNUM)),
        token("pypi_token", "pypi-AgE", at_least(50)),
        token("sendgrid_key", r"SG\.", r"[\w-]{22}\.[\w-]{43}", "sg."),
        token("counterfoil_key", "cf_", at_least(30)),
        Pattern("jwt", r"eyJ(?<![\w-]eyJ)[\w-]{10,1024}+\.eyJ[\w-]{8}[\w-]*+(?:\.[\w-]*+)?", (".eyj",)),
        Pattern(
            "private_key",
            # The body must follow, since code that only names the header holds no key.
            r"-----BEGIN [A-Z0-9 ]{0,12}PRIVATE KEY(?: BLOCK)?-----(?:[\s\"',]|\\[rn]){0,40}+"
            r"(?:[A-Za-z-]{4,12}+: [^\n\\]{1,80}+(?:\s|\\[rn]){1,40}+){0,3}+[A-Za-z0-9+/]{32}"
            r"[\w+/=\s\\\"',]*+(?:-----END [A-Z0-9 ]{1,30}+-----)?",
            ("-----begin ",),
        ),
        Pattern(
            "bearer_token",
            rf"{word('[Bb]earer')}[ \t]{{1,4}}+(?P<hit>{at_least(20, '[A-Za-z0-9_.~+/=-]')})",
            ("bearer",),
            check=has_digits,
        ),
        Pattern(
            "url_password",
            rf"://[^\s:/@]{{0,64}}+:(?![$%{{<\[]|{STOCK_PASSWORD}@)(?P<hit>[^\s/@\"]{{3,128}}+)@[\w\[]",
            ("://",),
            view="lower",
            check=is_filled_in,
        ),
        Pattern(
            "assigned_secret",
            rf"(?:password|passwd|secret|token|(?:api|secret)[_-]?key){ASSIGNED}"
            rf"(?P<hit>[\w+/!@#^&*-]{{8}}[\w+/=!@#$%^&*-]{{0,120}}+)(?![(\[]|\.\w)",
            ("=", ":"),
            view="lower",
            check=has_digits,
        ),
    ),
    signal="secret_key",
)
