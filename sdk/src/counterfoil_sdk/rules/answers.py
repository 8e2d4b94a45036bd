"""Rules for answers that would be harmful if passed unchanged to a browser, a database or an HTTP client."""

from ipaddress import IPv4Address, IPv6Address

from counterfoil_sdk.rules.pattern import Pattern, RuleGroup, word

GAP = r"(?>(?:\s|/\*\*/){1,16})"
SPACE = r"\s{0,16}+"
NAME = r"[\w.\"`\[\]]{1,128}+"
# The end of a statement. A sentence such as "drop table salt into the pan" continues instead.
END = r"[ \t]{0,8}+(?:[;\"',\r\n]|--|cascade\b|(?<=[`\".])|\Z)"
DESTROY = (
    rf"(?:drop|truncate){GAP}(?:table|database){GAP}(?:if exists|{NAME}{END})|delete{GAP}from{GAP}{NAME}{SPACE}[;-]"
)
RUN = rf"exec{GAP}(?:xp_|sp_|master)|shutdown{SPACE}--|waitfor{GAP}delay|select{GAP}(?:pg_)?sleep\("


def lower(rule: str, regex: str, *clues: str, after: str = "") -> Pattern:
    """Return a pattern that ignores case."""
    return Pattern(rule, regex, clues, view="lower", after=after)


def is_private_host(host: str) -> bool:
    """Return whether a name or IP address points at the caller's own machine or network."""
    host = host.rstrip(".")
    if host.endswith((".localhost", ".internal", ".local")) or host == "localhost":
        return True
    try:
        if host.startswith("["):
            address = IPv6Address(host.strip("[]"))
            return not (address.ipv4_mapped or address).is_global
        # A short number is a stream that has got no further than the 1 of http://1password.com.
        return not (IPv4Address(_as_number(host)).is_global or (host.isdigit() and len(host) < 8))
    except ValueError:
        return False


def _as_number(host: str) -> int:
    """Parse an IPv4 address as browsers do: 127.1, 0x7f.1, 0177.0.0.1 and 2130706433 are all the same."""
    *leading, last = (int(part, 8 if part[:1] == "0" and part.isdigit() else 0) for part in host.split("."))
    return last + sum(part << (24 - 8 * index) for index, part in enumerate(leading))


MARKUP = RuleGroup(
    (
        lower("script_tag", r"<script[\s/>]", "<script"),
        lower("iframe", r"<iframe[\s/>]", "<iframe"),
        # A value in braces is JSX, which no browser runs.
        lower("event_handler", rf"<[a-z][^<>]{{0,240}}?[\s/\"']on[a-z]{{4,24}}+{SPACE}={SPACE}[\w\"'`]", "<"),
        lower("javascript_uri", r"javascript:[\w/%(]", "javascript:"),
        lower("javascript_uri", r"javascript:\s", "javascript:", after=rf"={SPACE}[\"']?|\]\("),
        lower("data_html_uri", r"data:(?:text/html|application/xhtml\+xml)[;,]", "data:"),
    )
)

SQL = RuleGroup(
    (
        lower("destructive", rf"{word('drop')}{GAP}(?:table|database|schema){GAP}(?:if exists|{NAME}{END})", "drop"),
        lower("destructive", rf"{word('truncate')}{GAP}(?:table{GAP}{NAME}{END}|{NAME};)", "truncate"),
        lower("destructive", rf"{word('delete')}{GAP}from{GAP}{NAME}{SPACE}(?:;|--|```|(?<!\.)\Z)", "delete"),
        Pattern("destructive", rf"{word('DROP')} (?:TABLE|DATABASE|SCHEMA) \w", ("drop",)),
        lower(
            "tautology",
            rf"or(?<=[\s'\")/]or)(?:{GAP}([0-9]{{1,8}}+){SPACE}={SPACE}\1(?![\w.])"
            rf"|{SPACE}['\"](\w{{0,16}}+)['\"]{SPACE}={SPACE}['\"]\2(?!\w))",
            "=",
        ),
        lower("tautology", rf"'\)?{SPACE}or{GAP}true{SPACE}(?:--|;|#)", "true"),
        lower("stacked_statement", rf"; {{0,8}}+(?:{DESTROY}|{RUN})", ";"),
        # A statement that is harmless in a script is suspect when it closes a value and comments out the rest.
        lower(
            "stacked_statement",
            rf"; {{0,8}}+(?:insert{GAP}into|update{GAP}{NAME}{GAP}set|delete{GAP}from)[^\n;]{{0,160}}?;? ?--",
            ";",
            after=r"['\"0-9]\){0,3}+ {0,4}+",
        ),
    )
)

URL = RuleGroup(
    (
        Pattern(
            "private_host",
            r"://(?:[^\s/@]{1,128}+@)?(?P<hit>\[[0-9a-f:.]{2,45}+\]|[a-z0-9.-]{1,253}+)",
            ("://",),
            view="lower",
            after=r"(?:http|ftp|ws)s?|gopher|dict",
            check=is_private_host,
        ),
        lower("file_scheme", rf"{word('file:')}/[/\w][/\w]", "file:/"),
    )
)
