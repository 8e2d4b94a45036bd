"""What the log says of the model that smart routing gave a session."""

from counterfoil.records.record import Labels
from counterfoil.smart_routing.features import Tier
from counterfoil.store.database import Database
from counterfoil.store.logs import queries
from counterfoil.store.logs.details import DetailsCodec
from counterfoil.store.logs.filters import LogFilter

_CALLS_BACK = 20


def past_routing(database: Database, key_id: int, labels: Labels, mode: str) -> tuple[Tier, str] | None:
    """Of its recent calls, the one with the most input has the most in a prompt cache."""
    wanted = LogFilter({"key_id": key_id, "session_id": labels.session_id, "agent_id": labels.agent_id})
    with database.read() as connection:
        rows = queries.newest(connection, wanted, _CALLS_BACK)
    codec = DetailsCodec()
    for row in sorted((row for row in rows if row["prompt_tokens"]), key=lambda row: -row["prompt_tokens"]):
        routing = codec.details(row["details"]).metadata.get("routing")
        if routing and routing["requested_model"] == mode:
            return routing["tier"], routing["resolved_model"]
    return None
