"""SDK records and agent runs."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def _sdk_records() -> None:
    op.create_table(
        "sdk_records",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True, autoincrement=False),
        sa.Column("workspace_id", sa.Integer(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("timestamp_us", sa.BigInteger(), nullable=False),
        sa.Column("policy_tag", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text()),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("token_count", sa.Integer(), nullable=False),
    )
    op.create_index("sdk_records_by_seq", "sdk_records", ["workspace_id", "seq"], unique=True)
    op.create_table(
        "sdk_clients",
        sa.Column("workspace_id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("client_id", sa.Text(), primary_key=True),
        sa.Column("highest_seq", sa.BigInteger(), nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "systems",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("workspace_id", sa.Integer(), sa.ForeignKey("workspaces.id"), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("description", sa.Text(), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.Column("retired_us", sa.BigInteger()),
    )


def upgrade() -> None:
    _sdk_records()
    op.add_column("workspaces", sa.Column("run_quota", sa.Integer()))
    op.execute("INSERT INTO counters (name, value) VALUES ('jobs', 0)")
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("workspace_id", sa.Integer(), nullable=False),
        sa.Column("member_id", sa.Integer(), nullable=False),
        sa.Column("key_id", sa.Integer(), nullable=False),
        sa.Column("correlation_id", sa.Text(), nullable=False),
        sa.Column("otel_trace_id", sa.Text()),
        sa.Column("idempotency_key", sa.Text()),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("sealed_order", sa.LargeBinary()),
        sa.Column("task_slug", sa.Text()),
        sa.Column("archive_id", sa.Text()),
        sa.Column("budget", sa.BigInteger()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.Column("started_us", sa.BigInteger()),
        sa.Column("cancelled_us", sa.BigInteger()),
        sa.Column("finished_us", sa.BigInteger()),
        sa.Column("delivery", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("heartbeat_us", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("lost_workers", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("last_event", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("shelf", sa.Text(), nullable=False),
        sa.Column("absence", sa.Text()),
    )
    op.create_index("jobs_by_time", "jobs", ["created_us"])
    op.create_index("jobs_by_status", "jobs", ["status"])
    op.create_index("jobs_by_correlation", "jobs", ["correlation_id"])
    op.create_index("jobs_by_idempotency_key", "jobs", ["key_id", "idempotency_key"], unique=True)
    op.create_table(
        "job_trials",
        sa.Column("job_id", sa.Text(), sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("harbor_agent", sa.Text(), nullable=False),
        sa.Column("model", sa.Text()),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("started_us", sa.BigInteger()),
        sa.Column("finished_us", sa.BigInteger()),
        sa.Column("reward", sa.Double()),
        sa.Column("rewards", sa.JSON(none_as_null=True)),
        sa.Column("error_type", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("sandbox", sa.Text()),
        sa.Column("stopped_by_budget", sa.Boolean(), nullable=False),
        sa.Column("clamped", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "job_events",
        sa.Column("job_id", sa.Text(), sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
    )
    op.create_table(
        "leases",
        sa.Column("token_hash", sa.Text(), primary_key=True),
        sa.Column("key_id", sa.Integer(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("trial_id", sa.Text(), nullable=False),
        sa.Column("correlation_id", sa.Text(), nullable=False),
        sa.Column("job_budget", sa.BigInteger()),
        sa.Column("trial_budget", sa.BigInteger()),
        sa.Column("expires_us", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "archives",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("member_id", sa.Integer(), nullable=False),
        sa.Column("key_id", sa.Integer(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("shelf", sa.Text(), nullable=False),
        sa.Column("used_us", sa.BigInteger(), nullable=False),
    )
