"""The content of a tool's row is shown in `log_metadata`, but kept with the bodies, where it can be erased."""

from types import MappingProxyType

import msgspec

from counterfoil.store.content import Absence, Content
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

# By log type: the names of the request body and of the response body.
SHOWN_AS = MappingProxyType(
    {
        "mcp": ("mcp_arguments", "mcp_result_summary"),
        "web_search": ("web_search_query", "web_search_results"),
    }
)
MAX_LISTED_BYTES = 64 << 10  # a page has up to 200 rows


def as_metadata(log_type: str, content: Content | Absence, *, listed: bool = False) -> JsonObject:
    if log_type not in SHOWN_AS:
        return {}
    texts = texts_of(content)
    if listed:
        texts = [
            jsontext.dumps({"_truncated": True, "size": len(text)}) if len(text) > MAX_LISTED_BYTES else text
            for text in texts
        ]
    return dict(zip(SHOWN_AS[log_type], map(as_raw, texts), strict=True))


def texts_of(content: Content | Absence) -> list[bytes]:
    return list(content) if isinstance(content, Content) else [jsontext.dumps({f"_{content}": True})] * 2


def as_raw(text: bytes) -> msgspec.Raw:
    """It stays JSON text, so no depth or number in it can fail to come back."""
    return msgspec.Raw(text.decode(errors="replace"))
