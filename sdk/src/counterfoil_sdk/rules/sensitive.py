"""Rules for sensitive data with a fixed format: keys, tokens, passwords, and personal data such as card numbers."""

import re
from collections.abc import Callable
from ipaddress import ip_address

from counterfoil_sdk.rules.pattern import Pattern, RuleGroup, word

PLACEHOLDER = r"xxxxxx|00000000|\*\*\*|\.\.\.|example|your[_-]|placeholder|changeme|redacted"
STOCK_PASSWORD = r"(?:my|your|db)?[_-]?(?:pass|password|passwd|pwd|secret|token)"

ALNUM = "[A-Za-z0-9]"
OUR_KEY = r"[0-9a-f]{48}(?:[0-9a-f]{16}|-once)\b"
BREAK = r"""(?>(?:[\s"',]|\\[rn]){0,40})"""
ASSIGNED = r"""["']?[ \t]{0,4}+[:=][ \t]{0,4}+["']?"""

# Follows a number's first character: the number does not continue a word, a decimal or a longer id.
FIRST = r"(?:(?<![\w+].)|(?<=\\[nrt].))(?<![0-9][.-].)(?<![A-Za-z]-.)"
LAST = r"(?!\w|[.-][0-9]|-[A-Za-z])"
# What stands between a label and its value, as in `"phone_number": "` or `SSN is `.
LABELS = r"""(?:[ _-]?(?:number|num|no\b))?(?: is| was)?[ \t"'.:=#*]{0,6}+"""
REFERENCE = (
    r"(?<![a-z])(?:order|invoice|part|sku|serial|tracking|ticket|ref|reference|isbn|imei|build|model|item"
    rf"|(?:order|trace|span|request|message|event|job)[ _-]?id){LABELS}"
)
VERSION = (
    r"(?:(?:version|(?<![a-z])(?:ver|v|release|build|firmware|section|clause|chapter|paragraph|oid))"
    + r"""(?: is| to)?[ _"'.:=(]{0,6}+|[=~<>]= ?|[a-z]/)"""
)
# Of the numbers that begin with 9, only taxpayer numbers are issued, and their middle is 50 or more.
SSN_AREA = rf"[0-9]{FIRST}[0-9]{{2}}(?<!000)(?<!666)(?!(?<=9..).[0-4])(?!.00)"
SSN_SERIAL = rf"(?!0000)[0-9]{{4}}{LAST}"
SSN_LABEL = rf"(?:ssn|social[ _]security){LABELS}"
PHONE_LABEL = (
    r"(?:phone|(?<![a-z])(?:tel|telefon|mobile|cell|fax|whatsapp)|(?:call|text|ring|reach) (?:me|us|him|her) (?:at|on))"
    + LABELS
)
DECIMAL_OR_DATE = r"[0-9]{2,3}+\.[0-9]{5}|[0-9]{4,14}+\.[0-9]|[0-9]{4}-[01][0-9]-"
LATIN = r"\w\u00c0-\u024f"
CARD_LENGTHS = {
    ("4",): (16, 19),
    ("51", "52", "53", "54", "55", "222", "223", "224", "225", "226", "227", "228", "229"): (16,),
    ("23", "24", "25", "26", "270", "271", "2720"): (16,),
    ("34", "37"): (15,),
    ("300", "301", "302", "303", "304", "305", "36", "38"): (14,),
    ("35", "6011", "62", "644", "645", "646", "647", "648", "649", "65"): (16, 19),
}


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


def is_card(number: str) -> bool:
    """Return whether a number has a card network's prefix and length, and passes the Luhn check."""
    digits = number.replace(" ", "").replace("-", "")
    if not any(digits.startswith(prefixes) and len(digits) in lengths for prefixes, lengths in CARD_LENGTHS.items()):
        return False
    doubled = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (doubled + sum(map(int, digits[::-2]))) % 10 == 0


def is_host_address(address: str) -> bool:
    """Return whether an IP address could be a person's: valid, and not loopback, a netmask or a whole network."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    special = parsed.is_loopback or parsed.is_multicast or parsed.is_reserved or parsed.is_link_local
    return not (special or address.startswith("0.") or address.endswith((".0", "::")))


def number(rule: str, regex: str, *clues: str, after: str = "", check: Callable[[str], bool] | None = None) -> Pattern:
    """Return a pattern for a number that is not labelled as something else, such as an order number."""
    return Pattern(rule, regex, clues, after=after, not_after=REFERENCE, check=check, reach=64)


PERSONAL = RuleGroup(
    (
        number("ssn_pattern", rf"{SSN_AREA}-[0-9]{{2}}-{SSN_SERIAL}", "00-00-0000"),
        number("ssn_pattern", rf"{SSN_AREA}(?<![0-9] ...) [0-9]{{2}} {SSN_SERIAL}(?! [0-9])", "00 00 00"),
        number("ssn_pattern", rf"[0-9]{FIRST}[0-9]{{8}}{LAST}", "000000", after=SSN_LABEL),
        Pattern(
            "email",
            # The first look-ahead leaves out icon@2x.png, and the last one git@host:path.
            rf"@(?<=[^\s@]@)(?![1-4]x\.)(?:[{LATIN}-]{{1,63}}+\.(?=[{LATIN}])){{1,6}}[A-Za-z]{{2,24}}+"
            r"(?<!\.service)(?![\w(]|:[\w/~])",
            ("@",),
            after=rf"(?P<hit>(?<![{LATIN}])[{LATIN}][{LATIN}.+%'-]{{0,63}}+)",
            not_after=r"://[^\s/]{1,64}+|\b(?:ssh|scp|sftp) [\w.-]{1,32}+",
        ),
        number("phone", rf"\([0-9]{{3}}\) ?[0-9]{{3}}[ .-][0-9]{{4}}{LAST}", "(000)"),
        number("phone", rf"[0-9]{FIRST}(?:(?<=1)-[0-9])?[0-9]{{2}}-[0-9]{{3}}-[0-9]{{4}}{LAST}", "000-000"),
        # With dots or spaces it could be any figures, so it must keep to the North American plan.
        number(
            "phone",
            rf"[2-9]{FIRST}(?<![0-9]{{2}} .)[0-9]{{2}}[ .][2-9][0-9]{{2}}[ .-][0-9]{{4}}{LAST}(?! [0-9]{{3}})",
            *("000.000", "000 000"),
        ),
        Pattern(
            "phone", rf"\+(?<![\w+)]\+)(?!{DECIMAL_OR_DATE})[1-9](?>(?:[ .()-]{{0,2}}+[0-9]){{8,14}})(?!\w)", ("+",)
        ),
        number(
            "phone",
            rf"[(0-9]{FIRST}(?=[0-9 .()/-]{{0,12}}?(?:[0-9]{{3}}[ .-]?[0-9]{{3}}|[0-9]{{2}} [0-9]{{2}} [0-9]{{2}}))"
            r"(?>(?:[ .()/-]{0,2}+[0-9]){8,13})(?![\w:])",
            *("000000", "000-000", "000.000", "000 000", "00 00 00"),
            after=PHONE_LABEL,
        ),
        Pattern(
            "ip_address",
            r"[0-9](?:(?<![\w.].)|(?<=\\[nrt].))(?<![A-Za-z]-.)[0-9]{0,2}+(?:\.[0-9]{1,3}+){3}"
            r"(?!\w|\.\w|[-+~](?![0-9]{1,3}+\.)\w)",
            (".0.0", ".00.0", ".000.0"),
            not_after=VERSION,
            check=is_host_address,
            reach=32,
        ),
        Pattern(
            "ip_address",
            r"2(?<![\w:]2)[0-9A-Fa-f]{3}(?>(?::[0-9A-Fa-f]{0,4}+){2,7})(?!\w)",
            (":",),
            check=is_host_address,
        ),
        number(
            "credit_card",
            rf"[2-6]{FIRST}[0-9]{{3}}(?:[0-9]{{10,15}}+|(?:[ -][0-9]{{4}}){{3}}|[ -][0-9]{{6}}[ -][0-9]{{4,5}}+){LAST}",
            *("000000", "000-000", "000 000"),
            check=is_card,
        ),
    )
)
