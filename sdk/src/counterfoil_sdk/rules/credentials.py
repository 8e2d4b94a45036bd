"""Rules for keys, tokens and passwords."""

import re

from counterfoil_sdk.rules.pattern import Pattern, RuleGroup, word

PLACEHOLDER = r"xxxxxx|00000000|\*\*\*|\.\.\.|example|your[_-]|placeholder|changeme|redacted"
STOCK_PASSWORD = r"(?:my|your|db)?[_-]?(?:pass|password|passwd|pwd|secret|token)"


def is_filled_in(secret: str) -> bool:
    """Return whether a secret looks real, and not like a placeholder from documentation."""
    return not re.search(PLACEHOLDER, secret, re.IGNORECASE)


def has_digits(secret: str) -> bool:
    """Return whether a value mixes digits and letters, which tells an unprefixed secret from a name or a number."""
    return any(map(str.isdigit, secret)) and any(map(str.isalpha, secret)) and is_filled_in(secret)


def token(rule: str, prefix: str, rest: str, *clues: str) -> Pattern:
    """Return a pattern for a key that its issuer marks with a prefix."""
    return Pattern(rule, word(prefix) + rest, clues or (prefix.lower(),), check=is_filled_in)


def at_least(count: int, characters: str = r"[\w-]") -> str:
    """Return a regex for `count` or more characters. Its open end comes last and cannot fail, so never backtracks."""
    return f"{characters}{{{count}}}{characters}*+"


ALNUM = "[A-Za-z0-9]"
OUR_KEY = r"[0-9a-f]{48}(?:[0-9a-f]{16}|-once)\b"
BREAK = r"""(?>(?:[\s"',]|\\[rn]){0,40})"""
ASSIGNED = r"""["']?[ \t]{0,4}+[:=][ \t]{0,4}+["']?"""

CREDENTIALS = RuleGroup(
    (
        token(
            "openai_key",
            "sk-",
            rf"(?:(?:proj|svcacct|admin)-[\w-]{{20}}|(?!{OUR_KEY}|ant-|or-)(?:[a-z]{{2,8}}+-)?{ALNUM}{{20}})[\w-]*+",
        ),
        token("anthropic_key", "sk-ant-", at_least(24), "sk-"),
        token("openrouter_key", "sk-or-", at_least(32), "sk-"),
        Pattern("aws_access_key", rf"{word('A')}[KS]IA[A-Z0-9]{{16}}(?!{ALNUM})", ("akia", "asia")),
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
        *(token("stripe_key", prefix, rf"(?:live|test)_{at_least(20, ALNUM)}") for prefix in ("sk_", "rk_")),
        token("stripe_key", "whsec_", at_least(24, ALNUM)),
        token("huggingface_token", "hf_", at_least(30, ALNUM)),
        token("npm_token", "npm_", at_least(36, ALNUM)),
        token("pypi_token", "pypi-AgE", at_least(50)),
        token("sendgrid_key", r"SG\.", r"[\w-]{22}\.[\w-]{43}", "sg."),
        token("counterfoil_key", "sk-", OUR_KEY),
        token("counterfoil_key", "login-", "[0-9a-f]{64}", "login-"),
        token("counterfoil_key", "counterfoil-secret-", "[0-9]-[0-9a-f]{64}", "-secret-0"),
        Pattern("jwt", r"eyJ(?<![\w-]eyJ)[\w-]{10,1024}+\.eyJ[\w-]{8}[\w-]*+(?:\.[\w-]*+)?", (".eyj",)),
        Pattern(
            "private_key",
            # The body must follow, since code that only names the header holds no key.
            rf"-----BEGIN [A-Z0-9 ]{{0,12}}PRIVATE KEY(?: BLOCK)?-----{BREAK}"
            rf"(?>(?:[A-Za-z-]{{4,12}}+: [^\n\\]{{1,80}}+{BREAK}){{0,3}})[A-Za-z0-9+/]{{16}}"
            r"[\w+/=\s\\\"',]*+(?:-----END [A-Z0-9 ]{1,30}+-----)?",
            ("-----begin ",),
        ),
        Pattern(
            "bearer_token",
            rf"{word('bearer')}[ \t]{{1,4}}+(?P<hit>{at_least(20, '[A-Za-z0-9_.~+/=-]')})",
            ("bearer",),
            view="lower",
            check=has_digits,
        ),
        Pattern(
            "url_password",
            rf"://[^\s:/@\[]{{0,64}}+:(?![$%{{<\[]|{STOCK_PASSWORD}@)(?P<hit>[^\s/@\"]{{3,128}}+)@[\w\[]",
            ("://",),
            view="lower",
            check=is_filled_in,
        ),
        Pattern(
            "basic_auth", r"Basic (?P<hit>[A-Za-z0-9+/]{12,512}+={0,2})", ("basic ",), after=rf"authorization{ASSIGNED}"
        ),
        *(
            Pattern(
                "assigned_secret",
                rf"{sign}[ \t]{{0,4}}+[\"']?(?=[^\s0-9]{{0,32}}+[0-9])"
                r"(?P<hit>[\w+][\w+/!@#$%^&*-]{7,1024}+)(?![(\[]|\.\w)",
                (sign,),
                after=r"(?:password|passwd|secret|(?:api|secret|account)[_-]?key"
                r"|(?:access|api|auth|refresh)[_-]?token)[\"']?[ \t]{0,4}+",
                check=has_digits,
            )
            for sign in ":="
        ),
    ),
    signal="secret_key",
)
