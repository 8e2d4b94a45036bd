"""Finds values that follow a secret's name in text: in a shell, a URL, a header, a config file or code."""

import re
import string
from collections.abc import Iterator

from counterfoil.records.secret_names import Secrecy, SecretNames

Found = tuple[int, int, Secrecy]  # from, to, and how secret

VERSION = re.compile(rb"[\^~<>=]*\d+\.\d+\.[\dx*]")  # of a package such as js-cookie
_NAME_BYTES = (string.ascii_letters + string.digits + "_-").encode()
_AFTER_NAME = re.compile(
    rb"""(?P<rest>[\w-]{0,64}+)(?:
        \\{0,3}["']?,?\s{1,40}\\{0,3}"?value\\{0,3}"?:                         # a name and a value
      | :[ ]?&?(?:[Ss]tr(?:ing)?|SecretStr|Optional\[str\])[ ]{0,3}=           # with a type
      | [\\"'`*\]]{0,4}[ \t]{0,40}(?::=|=>|=(?!=)|:(?!:)|\xef\xbc\x9a)(?:\*\*(?=[ ]))?
      | (?P<loose>>|[ ]|["'],)                                                 # needs one of _LEADS
    )[ \t]{0,40}""",
    re.VERBOSE,
)
_LEADS = (b"<", b"--", b"ENV ", b"define('", b'define("')
_QUOTED = re.compile(rb"""\\{1,3}"([^"\\\n]*)|"((?:[^"\\\n]|\\.)*+)|'([^'\n]*)|`([^`\n]*)""")
_STRING_PREFIX = re.compile(rb"""[bfr]["']""")
_BARE = re.compile(rb"""([^\s"'`,;&<\\]*)""")
_BARE_IN_A_SHELL = re.compile(rb"""([^\s"'`\\]*)""")
_BARE_COOKIES = re.compile(rb"""([^\s"'`\\=]{1,128}=[^\r\n"'`\\]*|)""")
_SCHEME = re.compile(rb"(?i:bearer|basic|token|api-?key|bot|key) +")
_NO_SECRET = re.compile(
    rb"\$[{(]|\$(?:[A-Z_][A-Z0-9_]*|[a-z_]+)$|[{<]|%[s(]|\*|(?:Bearer|Basic) (?:\$?\{|$)"  # a placeholder
    rb"|[\s),;\]]"  # what follows a closing quote, as in input("Password: ")
)
_CODE = re.compile(
    rb"[\w.:]*[(\[<]|--|[A-Za-z_$][\w$]{0,30}(?:\??\.[A-Za-z_]\w{0,30})+[!;,)\]}]*$"
    rb"|(?i:none|null|nil|undefined|true|false|str|string|text|bytes|int|bool|any|required|await|new)[,;)]*$"
)
_IDENTIFIER = re.compile(rb"[A-Za-z_]*+[)\]}:]*$")
_LAST_WORD = re.compile(rb"[A-Za-z]+(?:[ \t]{0,40}(?:[\r\n]|\\n|$)|[;&<\"'`])")


def assigned_secrets(names: SecretNames, hints: list[str], data: bytes, lowered: str) -> Iterator[Found]:
    for hint in hints:
        position = 0
        while (found := lowered.find(hint, position)) >= 0:
            position = found + len(hint)
            if not (after := _AFTER_NAME.match(data, position)):
                continue
            before = data[max(found - 64, 0) : found]
            lead = before.rstrip(_NAME_BYTES)
            name = before[len(lead) :] + data[found : after.end("rest")]
            if after["loose"] and not (lead.endswith(_LEADS) or name.startswith(_LEADS)):
                continue
            if secrecy := _secrecy(names, lead, name):
                start, position, is_bare = _value(data, after.end(), name, after["loose"])
                if _is_secret(data, start, position, name, secrecy, is_bare and not after["loose"], lead):
                    is_basic = lowered.startswith("basic ", after.end())
                    yield start, position, Secrecy.PASSWORD if is_basic else secrecy


def _secrecy(names: SecretNames, lead: bytes, name: bytes) -> Secrecy:
    if name.lower() == b"token":
        return Secrecy.IF_LONG
    if name.lower() == b"key" and lead.endswith(b" "):  # as in "API key"
        name = lead[:-1].rpartition(b" ")[2] + name
    return names.of_field(name.decode(errors="replace"))


def _value(data: bytes, position: int, name: bytes, loose: bytes | None) -> tuple[int, int, bool]:
    """Where it starts and ends, and whether it has no quotes."""
    if quoted := _QUOTED.match(data, position + bool(_STRING_PREFIX.match(data, position))):
        return *quoted.span(quoted.lastindex or 0), False
    scheme = _SCHEME.match(data, position)
    in_a_shell = name.isupper() and loose != b">"
    pattern = _BARE_COOKIES if name.lower().endswith(b"cookie") else _BARE_IN_A_SHELL if in_a_shell else _BARE
    bare = pattern.match(data, scheme.end() if scheme else position)
    assert bare is not None
    return *bare.span(), not scheme


def _is_secret(
    data: bytes, start: int, end: int, name: bytes, secrecy: Secrecy, may_be_code: bool, lead: bytes
) -> bool:
    if _NO_SECRET.match(data, start, end) or VERSION.match(data, start, end):
        return False
    if name.startswith(b"--") and (data[start:end].isupper() or data.startswith(b"-", start)):
        return False  # as in a command's help
    if not may_be_code:
        return True
    if _CODE.match(data, start, end + 1 if data.startswith(b"<", end) else end):
        return False
    if name.isupper() or secrecy is Secrecy.LISTED or not _IDENTIFIER.match(data, start, end):
        return True
    # A lone word is a variable if it is assigned as in code, or echoes the name, or has more after it.
    echoes = name.lower()[-5:] in data[start:end].lower()
    return not (lead.endswith(b".") or echoes or data.endswith(b" = ", 0, start)) and bool(
        _LAST_WORD.match(data, start)
    )
