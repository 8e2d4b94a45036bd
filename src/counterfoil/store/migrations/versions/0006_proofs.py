"""What proves a call's spend, a run's completeness, a job's result and a step of the clock."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    record_id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.add_column("usage_records", sa.Column("charged_to", sa.Text()))
    op.add_column("usage_records", sa.Column("previous_in_run", sa.BigInteger()))
    op.add_column("usage_records", sa.Column("previous_in_session", sa.BigInteger()))
    op.create_table(
        "run_heads",
        sa.Column("run", sa.LargeBinary(), primary_key=True),
        sa.Column("id", sa.BigInteger(), nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table("ledger_clock_steps", sa.Column("id", record_id, primary_key=True, autoincrement=False))
    op.create_table(
        "job_results",
        sa.Column("job_id", sa.Text(), sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("id", sa.BigInteger(), nullable=False),
        sa.Column("audit_row", sa.Text(), nullable=False),
    )
