"""Explains a call that read less from the prompt cache than the call before it had put there."""

from counterfoil.ids import ULID_LENGTH
from counterfoil.services.log_rows import StoredRow
from counterfoil.store import logs
from counterfoil.store.content import Absence, Content, read_content
from counterfoil.store.database import Connection
from counterfoil.store.filters import LogFilter
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject
from counterfoil.wire.prompt_diff import first_difference

_CALLS_BACK = 50
_SLACK_TOKENS = 256  # providers cache in blocks, and so leave the last few tokens out


def cache_miss(connection: Connection, row: StoredRow, content: Content | Absence) -> JsonObject | None:
    read = row["cache_read_input_tokens"]
    if row["log_type"] == "judge" or not row["prompt_tokens"] or not (previous := _previous(connection, row)):
        return None
    shortfall = min(previous["prompt_tokens"], row["prompt_tokens"]) - (read or 0)
    if read and shortfall <= max(_SLACK_TOKENS, read // 20):
        return None
    miss = {
        "previous_request_id": previous["request_id"],
        "seconds_since": round((row["timestamp_us"] - previous["timestamp_us"]) / 1e6, 3),
        "missed_tokens": None if read is None else shortfall,
    }
    before, after = _request(read_content(connection, previous["id"])), _request(content)
    if before is None or after is None:
        return None if read is None else miss | {"reason": "bodies_not_kept"}
    if difference := first_difference(before, after):
        return miss | {"reason": "changed", **difference._asdict()}
    return None if read is None else miss | {"reason": "unchanged"}


def _previous(connection: Connection, row: StoredRow) -> StoredRow | None:
    """Of the same key and sub-agent. An agent asks a small model on the side, so the same model comes first."""
    sent_none = row["request_id"][:ULID_LENGTH] == row["correlation_id"]
    run = {name: row[name] for name in ("session_id", *([] if sent_none else ["correlation_id"])) if row[name]}
    if not run:
        return None
    same = {"key_id": row["key_id"], "agent_id": row["agent_id"], "endpoint": row["endpoint"], "outcome": "success"}
    wanted = LogFilter(run | same)
    earlier = logs.newest(connection, wanted, _CALLS_BACK, before=(row["timestamp_us"], row["id"]))
    counted = [call for call in earlier if call["prompt_tokens"]]
    return min(counted, key=lambda call: call["model"] != row["model"], default=None)


def _request(content: Content | Absence) -> JsonObject | None:
    try:
        request = jsontext.load_object(content.request) if isinstance(content, Content) else {}
    except BadJson:
        return None
    return request if request.keys() & {"messages", "input"} else None
