"""Run ids and key names belong to a workspace, and a stored response to the trial that made it."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.drop_index("api_keys_by_live_name")
    is_live = sa.text("revoked_us IS NULL")
    op.create_index("api_keys_by_live_name", "api_keys", ["name"], sqlite_where=is_live, postgresql_where=is_live)
    op.add_column("erasures", sa.Column("workspace_id", sa.Integer()))
    op.add_column("stored_objects", sa.Column("trial", sa.Text()))
    # Earlier stops get workspace 0, and so keep applying to every workspace.
    stops = op.get_bind().execute(sa.text("SELECT run_id, stopped_us FROM stopped_runs")).mappings().all()
    op.drop_table("stopped_runs")
    stopped_runs = op.create_table(
        "stopped_runs",
        sa.Column("run_id", sa.Text(), primary_key=True),
        sa.Column("stopped_us", sa.BigInteger(), nullable=False),
        sa.Column("workspace_id", sa.Integer(), primary_key=True, autoincrement=False, server_default="0"),
    )
    op.bulk_insert(stopped_runs, [{**stop, "workspace_id": 0} for stop in stops])
