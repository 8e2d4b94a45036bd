"""The first schema."""

import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

RecordId = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _holder_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.Column("budget", sa.BigInteger()),
        sa.Column("budget_period", sa.Text(), server_default="lifetime", nullable=False),
        sa.Column("budget_reset_day", sa.Integer(), server_default="1", nullable=False),
        sa.Column("budget_mode", sa.Text(), server_default="strict", nullable=False),
        sa.Column("budget_reset_us", sa.BigInteger(), server_default="0", nullable=False),
    ]


def upgrade() -> None:
    op.create_table(
        "bodies",
        sa.Column("id", RecordId, autoincrement=False, nullable=False),
        sa.Column("request_body", sa.Text(), nullable=False),
        sa.Column("response_body", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "counters",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "request_logs",
        sa.Column("id", RecordId, autoincrement=False, nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("endpoint", sa.Text(), nullable=False),
        sa.Column("user_identity", sa.Text()),
        sa.Column("api_key_name", sa.Text()),
        sa.Column("auth_method", sa.Text()),
        sa.Column("client_ip", sa.Text()),
        sa.Column("trace_id", sa.Text(), nullable=False),
        sa.Column("parent_request_id", sa.Text()),
        sa.Column("error_message", sa.Text()),
        sa.Column("details", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("logs_by_trace", "request_logs", ["trace_id"])
    op.create_table(
        "spend",
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("reset_us", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("day", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("amount", sa.BigInteger(), nullable=False),
        sa.Column("calls", sa.BigInteger(), nullable=False),
        sa.Column("unpriced_calls", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("account", "reset_us", "day"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "stopped_runs",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("stopped_us", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("run_id"),
    )
    op.create_table(
        "stored_objects",
        sa.Column("object_id", sa.Text(), nullable=False),
        sa.Column("key_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("provider", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("object_id", "key_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "usage_records",
        sa.Column("id", RecordId, autoincrement=False, nullable=False),
        sa.Column("request_id", sa.Text(), nullable=False),
        sa.Column("timestamp_us", sa.BigInteger(), nullable=False),
        sa.Column("log_type", sa.Text(), nullable=False),
        sa.Column("workspace_id", sa.Integer(), nullable=False),
        sa.Column("member_id", sa.Integer()),
        sa.Column("key_id", sa.Integer()),
        sa.Column("tags", sa.Text()),
        sa.Column("correlation_id", sa.Text(), nullable=False),
        sa.Column("session_id", sa.Text()),
        sa.Column("agent_id", sa.Text()),
        sa.Column("model", sa.Text()),
        sa.Column("provider", sa.Text()),
        sa.Column("status_code", sa.Integer(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("response_time_ms", sa.Double()),
        sa.Column("ttft_ms", sa.Double()),
        sa.Column("prompt_tokens", sa.BigInteger()),
        sa.Column("completion_tokens", sa.BigInteger()),
        sa.Column("cache_read_input_tokens", sa.BigInteger()),
        sa.Column("cache_creation_input_tokens", sa.BigInteger()),
        sa.Column("reasoning_tokens", sa.BigInteger()),
        sa.Column("audio_input_tokens", sa.BigInteger()),
        sa.Column("audio_output_tokens", sa.BigInteger()),
        sa.Column("cost", sa.BigInteger()),
        sa.Column("cost_source", sa.Text(), nullable=False),
        sa.Column("cache_savings", sa.BigInteger()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("request_id"),
    )
    op.create_index("usage_by_correlation", "usage_records", ["correlation_id"])
    op.create_index("usage_by_key", "usage_records", ["key_id", "timestamp_us"])
    op.create_index(
        "usage_by_session",
        "usage_records",
        ["session_id"],
        sqlite_where=sa.text("session_id IS NOT NULL"),
        postgresql_where=sa.text("session_id IS NOT NULL"),
    )
    op.create_index("usage_by_time", "usage_records", ["timestamp_us", "id"])
    op.create_table(
        "workspaces",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        *_holder_columns(),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
    )
    op.create_table(
        "members",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("workspace_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("is_active", sa.Boolean(), nullable=False),
        sa.Column("password_hash", sa.Text()),
        *_holder_columns(),
        sa.ForeignKeyConstraint(["workspace_id"], ["workspaces.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
    )
    op.create_table(
        "api_keys",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("member_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("key_hash", sa.Text(), nullable=False),
        sa.Column("key_hint", sa.Text(), nullable=False),
        sa.Column("is_admin", sa.Boolean(), nullable=False),
        sa.Column("is_active", sa.Boolean(), nullable=False),
        sa.Column("is_managed", sa.Boolean(), nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("allowed_models", sa.JSON(none_as_null=True)),
        sa.Column("allowed_mcp_servers", sa.JSON(none_as_null=True)),
        sa.Column("rate_limit_rpm", sa.Integer()),
        sa.Column("run_budget", sa.BigInteger()),
        sa.Column("expires_us", sa.BigInteger()),
        sa.Column("revoked_us", sa.BigInteger()),
        *_holder_columns(),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("key_hash"),
    )
    op.create_index(
        "api_keys_by_live_name",
        "api_keys",
        ["name"],
        unique=True,
        sqlite_where=sa.text("revoked_us IS NULL"),
        postgresql_where=sa.text("revoked_us IS NULL"),
    )
    op.create_table(
        "logins",
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("member_id", sa.Integer(), nullable=False),
        sa.Column("expires_us", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"]),
        sa.PrimaryKeyConstraint("token_hash"),
    )
    op.execute("INSERT INTO counters (name, value) VALUES ('records', 0), ('access', 0)")
    now_us = time.time_ns() // 1000
    op.execute(f"INSERT INTO workspaces (name, created_us) VALUES ('default', {now_us})")
    op.execute(
        "INSERT INTO members (workspace_id, name, role, is_active, created_us) "
        "SELECT id, 'admin', 'admin', TRUE, created_us FROM workspaces"
    )
