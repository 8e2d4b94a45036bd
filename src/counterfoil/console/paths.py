"""Which paths are the console's. The server asks this before it has loaded any page."""

_SECTIONS = frozenset(
    {"", "login", "logout", "static", "logs", "runs", "evidence", "keys", "members", "providers", "settings", "account"}
)


def is_page(path: str) -> bool:
    return path[1:].partition("/")[0] in _SECTIONS
