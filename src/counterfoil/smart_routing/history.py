"""Finds in the log which model smart routing chose for a session."""

from counterfoil.records.record import Labels
from counterfoil.smart_routing.features import Tier
from counterfoil.store.database import Database
from counterfoil.store.logs import queries
from counterfoil.store.logs.details import DetailsCodec
from counterfoil.store.logs.filters import LogFilter

_CALLS_BACK = 20


def find_past_routing(database: Database, key_id: int, labels: Labels, mode: str) -> tuple[Tier, str] | None:
    """Return the tier and model of the recent call with the most input, which has the most in a prompt cache."""
    session = LogFilter({"key_id": key_id, "session_id": labels.session_id, "agent_id": labels.agent_id})
    with database.read() as connection:
        rows = queries.newest(connection, session, _CALLS_BACK)
    codec = DetailsCodec()
    for row in sorted((row for row in rows if row["prompt_tokens"]), key=lambda row: -row["prompt_tokens"]):
        routing = codec.details(row["details"]).metadata.get("routing")
        if routing and routing["requested_model"] == mode:
            return routing["tier"], routing["resolved_model"]
    return None
