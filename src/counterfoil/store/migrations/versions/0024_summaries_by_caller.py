"""Summaries that tell callers and single records apart. The earlier ones go, and a server builds them again."""

import sqlalchemy as sa
from alembic import op

revision = "0024"
down_revision = "0023"


def upgrade() -> None:
    op.drop_table("log_blocks")
    op.create_table(
        "log_blocks",
        sa.Column("block", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("first_us", sa.BigInteger(), nullable=False),
        sa.Column("last_us", sa.BigInteger(), nullable=False),
        sa.Column("errors", sa.Text(), nullable=False),
        sa.Column("kinds", sa.Text(), nullable=False),
        sa.Column("kind_indexes", sa.Text(), nullable=False),
    )
    op.create_table(
        "block_ids",
        sa.Column("block", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("characters", sa.Text(), nullable=False),
        sa.Column("longest", sa.Integer(), nullable=False),
        sa.Column("lowest", sa.LargeBinary(), nullable=False),
        sa.Column("highest", sa.LargeBinary(), nullable=False),
        sa.Column("lines", sa.Text(), nullable=False),
        sa.Column("indexes", sa.Text(), nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER TABLE block_ids ALTER lines SET STORAGE EXTERNAL")  # random ids hardly compress

    op.drop_index("run_totals_by_block")
    op.drop_index("run_totals_by_run")
    op.execute("DELETE FROM run_totals")
    op.add_column("run_totals", sa.Column("scope", sa.Integer(), nullable=False))
    ranked_by = ["run_id", "workspace_id", "kind_id", "calls", "cost_high", "cost_low"]
    op.create_index("run_totals_by_block", "run_totals", ["block", "scope", *ranked_by])
    op.create_index("run_totals_by_run", "run_totals", ["run_id", "scope"])
