"""Rules for personal data with a fixed format, such as phone and card numbers."""

from collections.abc import Callable
from ipaddress import ip_address

from counterfoil_sdk.rules.pattern import Pattern, RuleGroup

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
