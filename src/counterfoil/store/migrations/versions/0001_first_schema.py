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


def _partial_index(name: str, table: str, columns: list[str], where: str, unique: bool = False) -> None:
    op.create_index(name, table, columns, unique=unique, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def _content() -> None:
    op.create_table(
        "bodies",
        sa.Column("id", RecordId, primary_key=True, autoincrement=False),
        sa.Column("timestamp_us", sa.BigInteger(), nullable=False),
        sa.Column("request_blob", sa.BigInteger()),
        sa.Column("response_blob", sa.BigInteger()),
        sa.Column("absence", sa.Text()),
        sa.Column("salt", sa.LargeBinary()),
    )
    _partial_index("bodies_by_time", "bodies", ["timestamp_us"], "absence IS NULL")
    _partial_index("bodies_by_request", "bodies", ["request_blob"], "request_blob IS NOT NULL")
    _partial_index("bodies_by_response", "bodies", ["response_blob"], "response_blob IS NOT NULL")
    op.create_table(
        "erasures",
        sa.Column("before_us", sa.BigInteger(), nullable=False, index=True),
        *(sa.Column(name, sa.Text()) for name in ("request_id", "run_id")),
        sa.Column("member_id", sa.Integer()),
    )
    op.create_table(
        "blobs",
        sa.Column("id", RecordId, primary_key=True, autoincrement=False),
        sa.Column("workspace_id", sa.Integer(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("children", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_index("blobs_by_digest", "blobs", ["workspace_id", "digest"], unique=True)
    op.create_table(
        "blob_links",
        sa.Column("child_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("parent_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sqlite_with_rowid=False,
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute(
            "CREATE VIRTUAL TABLE blob_words USING fts5(words, content='', detail=none, columnsize=0, tokenize=ascii)"
        )
    else:
        op.execute("CREATE TABLE blob_words (rowid BIGINT PRIMARY KEY, words TSVECTOR NOT NULL)")
        op.execute("CREATE INDEX blob_words_by_word ON blob_words USING gin (words)")


def _totals() -> None:
    op.create_table(
        "call_kinds",
        sa.Column("id", RecordId, primary_key=True, autoincrement=False),
        sa.Column("log_type", sa.Text(), nullable=False),
        sa.Column("workspace_id", sa.Integer(), nullable=False),
        *(sa.Column(name, sa.Integer()) for name in ("member_id", "key_id")),
        *(
            sa.Column(name, sa.Text())
            for name in ("user_identity", "api_key_name", "tags", "route", "model", "provider")
        ),
        sa.Column("status_code", sa.Integer(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("outcome", "cost_source")),
    )
    op.create_table(
        "log_counts",
        *(sa.Column(name, sa.BigInteger(), primary_key=True, autoincrement=False) for name in ("day_us", "kind_id")),
        sa.Column("calls", sa.BigInteger(), nullable=False),
        sqlite_with_rowid=False,
    )
    sums = (
        *("calls", "cost", "cache_savings", "prompt_tokens", "completion_tokens"),
        *("cache_read_input_tokens", "cache_creation_input_tokens", "reasoning_tokens"),
        *("timed_calls", "response_time_us", "streamed_calls", "ttft_us", "paced_calls", "tokens_per_1000_s"),
        "notional_cost",
    )
    op.create_table(
        "usage_totals",
        sa.Column("grain", sa.Text(), primary_key=True),
        *(sa.Column(name, sa.BigInteger(), primary_key=True, autoincrement=False) for name in ("start_us", "kind_id")),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in sums),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("response_times", "ttfts")),
        sqlite_with_rowid=False,
    )


def _ledger() -> None:
    op.create_table(
        "ledger_leaves",
        sa.Column("id", RecordId, primary_key=True, autoincrement=False),
        sa.Column("leaf", sa.LargeBinary(), nullable=False),
        sa.Column("nodes", sa.LargeBinary()),
        sa.Column("sequence_number", sa.BigInteger()),
    )
    _partial_index("leaves_by_sequence", "ledger_leaves", ["sequence_number"], "sequence_number IS NOT NULL")
    head = op.create_table(
        "ledger_head",
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("peaks", sa.LargeBinary(), nullable=False),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in ("logged_us", "sequence_number")),
        sa.Column("link_hash", sa.Text(), nullable=False),
    )
    op.bulk_insert(head, [{"size": 0, "peaks": b"", "logged_us": 0, "sequence_number": 0, "link_hash": "GENESIS"}])
    op.create_table("ledger_purges", sa.Column("id", RecordId, primary_key=True, autoincrement=False))
    op.create_table(
        "ledger_keys",
        sa.Column("id", sa.Integer(), primary_key=True),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("verifier_key", "checkpoint")),
    )


def upgrade() -> None:
    _ledger()
    _content()
    _totals()
    op.create_table(
        "settings",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("section", "source")),
        sa.Column("chosen", sa.JSON(), nullable=False),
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
        sa.Column("timestamp_us", sa.BigInteger(), nullable=False),
        sa.Column("kind_id", sa.BigInteger(), nullable=False),
        sa.Column("sequence_number", sa.BigInteger()),
        *(sa.Column(name, sa.Text()) for name in ("content_hash", "previous_hash")),
        sa.PrimaryKeyConstraint("id"),
    )
    _partial_index("logs_by_sequence", "request_logs", ["sequence_number"], "sequence_number IS NOT NULL")
    op.create_index("logs_by_trace", "request_logs", ["trace_id"])
    op.create_index("logs_by_time", "request_logs", ["timestamp_us", "id", "kind_id"])
    op.create_index("logs_by_kind", "request_logs", ["kind_id", "timestamp_us", "id"])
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
        sa.Column("provider_request_id", sa.Text()),
        sa.Column("kind_id", sa.BigInteger(), nullable=False),
        sa.Column("notional_cost", sa.BigInteger()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("request_id"),
    )
    op.create_index("usage_by_correlation", "usage_records", ["correlation_id", "timestamp_us"])
    _partial_index("usage_by_session", "usage_records", ["session_id", "timestamp_us"], "session_id IS NOT NULL")
    _partial_index("usage_by_agent", "usage_records", ["agent_id"], "agent_id IS NOT NULL")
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
    _partial_index("api_keys_by_live_name", "api_keys", ["name"], "revoked_us IS NULL", unique=True)
    op.create_table(
        "logins",
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("member_id", sa.Integer(), nullable=False),
        sa.Column("expires_us", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"]),
        sa.PrimaryKeyConstraint("token_hash"),
    )
    op.execute(
        "INSERT INTO counters (name, value) VALUES ('records', 0), ('blobs', 0), ('access', 0), ('dead_words', 0)"
    )
    now_us = time.time_ns() // 1000
    op.execute(f"INSERT INTO workspaces (name, created_us) VALUES ('default', {now_us})")
    op.execute(
        "INSERT INTO members (workspace_id, name, role, is_active, created_us) "
        "SELECT id, 'admin', 'admin', TRUE, created_us FROM workspaces"
    )
