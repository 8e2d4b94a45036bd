"""What retention has deleted, and which erasures are unfinished."""

from contextlib import suppress

import msgspec
import sqlalchemy as sa
from alembic import op

from counterfoil.core.clock import DAY_US, now_us
from counterfoil.store.codec import CorruptValue
from counterfoil.store.logs.details import DetailsCodec

revision = "0007"
down_revision = "0006"

_DELETED_BY = {"usage": ("usage_records", "logs"), "row": ("logs",), "content": ("bodies",)}


def upgrade() -> None:
    expiries = op.create_table(
        "expiries",
        sa.Column("part", sa.Text(), primary_key=True),
        sa.Column("scope", sa.Text(), primary_key=True),
        sa.Column("before_us", sa.BigInteger(), nullable=False),
    )
    op.bulk_insert(expiries, [{"part": part, "scope": scope, "before_us": us} for (part, scope), us in _past().items()])
    op.create_table(
        "expired_runs",
        sa.Column("digest", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("workspace_id", sa.Integer(), primary_key=True, autoincrement=False),
        sqlite_with_rowid=False,
    )
    op.add_column("erasures", sa.Column("pending_up_to", sa.BigInteger()))
    op.execute("UPDATE erasures SET pending_up_to = 0")  # a crash may have cut any of them short


def _past() -> dict[tuple[str, str], int]:
    """Read from the ledger's purges what has expired so far."""
    found: dict[tuple[str, str], int] = {}
    codec = DetailsCodec()
    query = "SELECT timestamp_us, details FROM request_logs WHERE id IN (SELECT id FROM ledger_purges) ORDER BY id"
    for declared_us, details in op.get_bind().exec_driver_sql(query):
        with suppress(CorruptValue, msgspec.DecodeError, KeyError):  # `verify` reports a damaged purge
            purge = codec.details(details).metadata["purge"]
            for key in (
                (part, kind) for part in _DELETED_BY.get(purge["part"], ()) for kind in purge.get("log_types", ())
            ):
                found[key] = max(found.get(key, 0), purge["before_us"])
            if purge["part"] == "usage":
                found["unlisted_runs", ""] = declared_us
    # Totals were deleted without a purge, so only the setting tells of it.
    settings = sa.table("settings", sa.column("section"), sa.column("source"), sa.column("chosen", sa.JSON()))
    layers = sa.select(settings.c.chosen).where(settings.c.section == "logging").order_by(settings.c.source)
    chosen = {name: value for layer in op.get_bind().scalars(layers) for name, value in layer.items()}
    if days := chosen.get("totals_retention_days"):
        found["totals", ""] = (now_us() // DAY_US - days) * DAY_US
    return found
