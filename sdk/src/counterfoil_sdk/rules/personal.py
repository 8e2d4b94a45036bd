"""Personal data with a fixed shape."""

from ipaddress import ip_address

from counterfoil_sdk.rules.family import Family
from counterfoil_sdk.rules.pattern import Pattern

# Follows a number's first character: the number does not continue a word, a decimal or a longer id.
FIRST = r"(?<![\w+].)(?<![0-9][.-].)(?<![A-Za-z]-.)"
LAST = r"(?!\w|[.-][0-9]|-[A-Za-z])"
# What stands between a label and its value, as in `"phone_number": "` or `SSN is `.
LABELS = r"""(?:[ _-]?(?:number|num|no\b))?(?: is| was)?[ \t"'.:=#*]{0,6}+"""
REFERENCE = (
    r"(?<![a-z])(?:order|invoice|part|sku|serial|tracking|ticket|ref|reference|isbn|imei|id|build|model|item|case)"
    + LABELS
)
VERSION = (
    r"(?:(?:version|(?<![a-z])(?:ver|v|release|build|firmware|section|clause|chapter|paragraph|oid))"
    + r"""(?: is| to)?[ _"'.:=(]{0,6}+|[=~<>]= ?|[a-z]/)"""
)
SSN_AREA = rf"[0-8]{FIRST}[0-9]{{2}}(?<!000)(?<!666)"
CARD_LENGTHS = {
    ("4",): (16, 19),
    ("51", "52", "53", "54", "55", "222", "223", "224", "225", "226", "227", "228", "229"): (16,),
    ("23", "24", "25", "26", "270", "271", "2720"): (16,),
    ("34", "37"): (15,),
    ("300", "301", "302", "303", "304", "305", "36", "38"): (14,),
    ("35", "6011", "62", "644", "645", "646", "647", "648", "649", "65"): (16, 19),
}


def is_card(number: str) -> bool:
    """Has the prefix and length of a card network, and passes Luhn's check."""
    digits = number.replace(" ", "").replace("-", "")
    if not any(digits.startswith(prefixes) and len(digits) in lengths for prefixes, lengths in CARD_LENGTHS.items()):
        return False
    doubled = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (doubled + sum(map(int, digits[::-2]))) % 10 == 0


def is_host_address(address: str) -> bool:
    """A valid address that could be somebody's: not loopback, a netmask or a whole network."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    special = parsed.is_loopback or parsed.is_multicast or parsed.is_reserved or parsed.is_link_local
    return not (special or address.startswith("0.") or address.endswith((".0", "::")))


def is_dialable(number: str) -> bool:
    """As many digits as a whole telephone number has."""
    return 9 <= sum(map(str.isdigit, number)) <= 15


PERSONAL = Family(
    (
        Pattern(
            "ssn_pattern",
            rf"{SSN_AREA}(?:-(?!00)[0-9]{{2}}-|(?<![0-9] ...) (?!00)[0-9]{{2}} )(?!0000)[0-9]{{4}}{LAST}",
            ("000-00-0000", "000 00 0000"),
            not_after=REFERENCE,
        ),
        Pattern(
            "ssn_pattern",
            rf"{SSN_AREA}(?!00)[0-9]{{2}}(?!0000)[0-9]{{4}}{LAST}",
            ("000000000",),
            after=rf"(?:ssn|social[ _]security){LABELS}",
        ),
        Pattern(
            "email",
            # The first look-ahead leaves out icon@2x.png, and the last one git@host:path.
            r"@(?<=[^\s@]@)(?![1-4]x\.)(?:[A-Za-z0-9\u00c0-\u024f-]{1,63}+\.(?=[A-Za-z0-9])){1,6}[A-Za-z]{2,24}+"
            r"(?<!\.service)(?![\w(]|:[\w/~])",
            ("@",),
            after=r"(?P<hit>(?<![\w\u00c0-\u024f])[\w\u00c0-\u024f][\w\u00c0-\u024f.+%'-]{0,63}+)",
            not_after=r"://[^\s/]{1,64}+|\b(?:ssh|scp|sftp) [\w.-]{1,32}+",
        ),
        Pattern(
            "phone",
            rf"[(2-9]{FIRST}(?:(?<=\()[2-9][0-9]{{2}}\) ?|(?<!\()(?<![0-9] .)[0-9]{{2}}[ .-])"
            rf"[2-9][0-9]{{2}}[ .-][0-9]{{4}}{LAST}(?! [0-9]{{3}})",
            ("000-0000", "000.0000", "000 0000"),
            not_after=REFERENCE,
        ),
        Pattern("phone", rf"1{FIRST}[.-][2-9][0-9]{{2}}[.-][2-9][0-9]{{2}}[.-][0-9]{{4}}{LAST}", ("0-000", "0.000.")),
        Pattern(
            "phone",
            r"\+(?<![\w+)]\+)[1-9](?![0-9]{0,12}+\.[0-9]{5})(?:[ .()-]{0,2}+[0-9]){8,14}+(?!\w)",
            ("+0",),
            check=is_dialable,
        ),
        Pattern(
            "phone",
            rf"[(0-9]{FIRST}(?:[ .()/-]{{0,2}}+[0-9]){{8,13}}+(?![\w:])",
            ("phone", "tel", "mobile", "cell", "fax", "whatsapp", " me ", " us "),
            after=rf"(?:phone|(?<![a-z])(?:tel|mobile|cell|fax|whatsapp)|(?:call|text|ring|reach) (?:me|us) (?:at|on)){LABELS}",
            check=is_dialable,
        ),
        Pattern(
            "ip_address",
            r"[0-9](?<![\w.].)(?<![A-Za-z]-.)[0-9]{0,2}+(?:\.[0-9]{1,3}+){3}(?!\w|\.\w|-[A-Za-z])",
            ("0.0.0", "0.00.0", "0.000.0"),
            not_after=VERSION,
            check=is_host_address,
        ),
        Pattern(
            "ip_address",
            r"2(?<![\w:]2)[0-9a-f]{3}(?::[0-9a-f]{0,4}+){2,7}+(?!\w)",
            (":",),
            view="lower",
            check=is_host_address,
        ),
        Pattern(
            "credit_card",
            rf"[2-6]{FIRST}[0-9]{{3}}(?:[0-9]{{10,15}}+|(?:[ -][0-9]{{4}}){{3}}|[ -][0-9]{{6}}[ -][0-9]{{4,5}}+){LAST}",
            ("00000000000000", "0000 0000", "0000-0000"),
            not_after=REFERENCE,
            check=is_card,
        ),
    )
)
