"""Explains a call that read less from the prompt cache than the call before it had put there."""

from collections.abc import Callable, Iterable

from counterfoil.ids import ULID_LENGTH
from counterfoil.services.log_rows import StoredRow
from counterfoil.store import logs
from counterfoil.store.content import Absence, Content, read_content
from counterfoil.store.database import Connection
from counterfoil.store.filters import LogFilter
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject, as_object
from counterfoil.wire.prompt_diff import first_difference

CALLS_BACK = 50
_SLACK_TOKENS = 256  # providers cache in blocks, and so leave the last few tokens out


def cache_miss(connection: Connection, row: StoredRow, content: Content | Absence) -> JsonObject | None:
    if not (peers := peers_of(row)):
        return None
    wanted = LogFilter(peers | {"outcome": "success"})
    earlier = logs.newest(connection, wanted, CALLS_BACK, before=(row["timestamp_us"], row["id"]))
    return miss_after(
        earlier, row, lambda call: _request(content if call is row else read_content(connection, call["id"]))
    )


def peers_of(row: StoredRow) -> dict[str, object]:
    """The columns in which the calls that it is held against agree: its run, key and sub-agent. Empty if none can."""
    sent_none = row["request_id"][:ULID_LENGTH] == row["correlation_id"]
    run = {name: row[name] for name in ("session_id", *([] if sent_none else ["correlation_id"])) if row[name]}
    if not run or row["log_type"] == "judge" or not row["prompt_tokens"]:
        return {}
    return run | {name: row[name] for name in ("key_id", "agent_id", "endpoint")}


def miss_after(
    earlier: Iterable[StoredRow], row: StoredRow, request_of: Callable[[StoredRow], object]
) -> JsonObject | None:
    """`earlier` are its peers that succeeded, newest first."""
    # An agent asks a small model on the side, so the same model comes first.
    counted = [call for call in earlier if call["prompt_tokens"]]
    if not (previous := min(counted, key=lambda call: call["model"] != row["model"], default=None)):
        return None
    read = row["cache_read_input_tokens"]
    shortfall = min(previous["prompt_tokens"], row["prompt_tokens"]) - (read or 0)
    if read and shortfall <= max(_SLACK_TOKENS, read // 20):
        return None
    miss = {
        "previous_request_id": previous["request_id"],
        "seconds_since": round((row["timestamp_us"] - previous["timestamp_us"]) / 1e6, 3),
        "missed_tokens": None if read is None else shortfall,
    }
    before, after = as_object(request_of(previous)), as_object(request_of(row))
    if not all(request.keys() & {"messages", "input"} for request in (before, after)):
        return None if read is None else miss | {"reason": "bodies_not_kept"}
    if difference := first_difference(before, after):
        return miss | {"reason": "changed", **difference._asdict()}
    return None if read is None else miss | {"reason": "unchanged"}


def _request(content: Content | Absence) -> object:
    try:
        return jsontext.loads(content.request) if isinstance(content, Content) else None
    except BadJson:
        return None
