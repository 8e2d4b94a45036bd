"""The tables of records and the ledger. access/schema.py and jobs/schema.py have the others.

See docs/reference/formats/storage.md. Times are UTC microseconds, and money is picodollars.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()

# SQLite keeps a table in the order of its key only if that is spelled INTEGER.
RecordId = BigInteger().with_variant(Integer, "sqlite")


def partial_index(name: str, *columns: str, where: str) -> Index:
    """Return an index of the rows that match an SQL condition. On PostgreSQL, only migrations create indexes."""
    return Index(name, *columns, sqlite_where=text(where))


counters = Table(
    "counters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", BigInteger, nullable=False),
)


def _spend_table(name: str) -> Table:
    return Table(
        name,
        metadata,
        Column("account", Text, primary_key=True),
        Column("reset_us", BigInteger, primary_key=True, autoincrement=False),
        Column("day", Integer, primary_key=True, autoincrement=False),
        Column("amount", BigInteger, nullable=False),
        Column("calls", BigInteger, nullable=False),
        Column("unpriced_calls", BigInteger, nullable=False),
        Column("adjustments", BigInteger, nullable=False, server_default="0"),  # a part of `amount`
        sqlite_with_rowid=False,
    )


spend = _spend_table("spend")
earlier_spend = _spend_table("earlier_spend")  # see store/usage/earlier_spend.py

usage_records = Table(
    "usage_records",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("request_id", Text, nullable=False, unique=True),
    Column("timestamp_us", BigInteger, nullable=False),
    Column("log_type", Text, nullable=False),
    Column("workspace_id", Integer, nullable=False),
    Column("member_id", Integer),
    Column("key_id", Integer),
    Column("tags", Text),
    Column("correlation_id", Text, nullable=False),
    Column("session_id", Text),
    Column("agent_id", Text),
    Column("model", Text),
    Column("provider", Text),
    Column("status_code", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("response_time_ms", Double),
    Column("ttft_ms", Double),
    Column("prompt_tokens", BigInteger),
    Column("completion_tokens", BigInteger),
    Column("cache_read_input_tokens", BigInteger),
    Column("cache_creation_input_tokens", BigInteger),
    Column("reasoning_tokens", BigInteger),
    Column("audio_input_tokens", BigInteger),
    Column("audio_output_tokens", BigInteger),
    Column("cost", BigInteger),
    Column("cost_source", Text, nullable=False),
    Column("cache_savings", BigInteger),
    Column("provider_request_id", Text),
    Column("kind_id", BigInteger, nullable=False),
    Column("notional_cost", BigInteger),
    Column("charged_to", Text),  # null only in the records of the first release
    Column("previous_in_run", BigInteger),
    Column("previous_in_session", BigInteger),
    Column("rates", Text),
    Column("corrects_us", BigInteger),  # of an adjustment, as is `priced_calls`
    Column("priced_calls", BigInteger),
    Column("end_user", Text),
    partial_index("adjustments_by_usage", "corrects_us", where="corrects_us IS NOT NULL"),
    Index("usage_by_time", "timestamp_us", "id"),
    Index("usage_by_correlation", "correlation_id", "timestamp_us"),
    partial_index("usage_by_session", "session_id", "timestamp_us", where="session_id IS NOT NULL"),
    partial_index("usage_by_agent", "agent_id", where="agent_id IS NOT NULL"),
    partial_index("usage_by_end_user", "end_user", "timestamp_us", where="end_user IS NOT NULL"),
)

request_logs = Table(
    "request_logs",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("method", Text, nullable=False),
    Column("endpoint", Text, nullable=False),
    Column("user_identity", Text),
    Column("api_key_name", Text),
    Column("auth_method", Text),
    Column("client_ip", Text),
    Column("trace_id", Text, nullable=False),
    Column("parent_request_id", Text),
    Column("error_message", Text),
    Column("details", LargeBinary, nullable=False),
    Column("timestamp_us", BigInteger, nullable=False),
    Column("kind_id", BigInteger, nullable=False),
    Column("sequence_number", BigInteger),
    Column("content_hash", Text),
    Column("previous_hash", Text),
    partial_index("logs_by_sequence", "sequence_number", where="sequence_number IS NOT NULL"),
    Index("logs_by_trace", "trace_id"),
    Index("logs_by_time", "timestamp_us", "id", "kind_id"),
    Index("logs_by_kind", "kind_id", "timestamp_us", "id"),
)

# The columns of a usage record joined with its log row, each name once.
RECORD_COLUMNS = (*usage_records.c, *(column for column in request_logs.c if column.name not in usage_records.c))

kept_attempts = Table(  # see store/usage/kept_attempts.py
    "kept_attempts",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("details", LargeBinary, nullable=False),
)

log_keywords = Table(  # see store/logs/keywords.py
    "log_keywords",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("words", Text, nullable=False),
)

bodies = Table(
    "bodies",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("timestamp_us", BigInteger, nullable=False),
    Column("request_blob", BigInteger),
    Column("response_blob", BigInteger),
    Column("absence", Text),
    Column("salt", LargeBinary),
    partial_index("bodies_by_time", "timestamp_us", where="absence IS NULL"),
    partial_index("bodies_by_request", "request_blob", where="request_blob IS NOT NULL"),
    partial_index("bodies_by_response", "response_blob", where="response_blob IS NOT NULL"),
)

erasures = Table(
    "erasures",
    metadata,
    Column("before_us", BigInteger, nullable=False, index=True),
    Column("request_id", Text),
    Column("run_id", Text),
    Column("member_id", Integer),
    Column("workspace_id", Integer),
    Column("pending_up_to", BigInteger),  # the last record's id when it began. Null once it is finished
    Column("end_user", Text),
)

legal_holds = Table(
    "legal_holds",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("workspace_id", Integer),  # the one that is held, or that of the run
    Column("member_id", Integer),
    Column("run_id", Text),
    Column("reason", Text),
    Column("placed_by", Text, nullable=False),
    Column("placed_us", BigInteger, nullable=False),
    Column("lifted_by", Text),
    Column("lifted_us", BigInteger),
    Column("lifted_after_id", BigInteger),  # the last record's id at that time
)

expiries = Table(
    "expiries",
    metadata,
    Column("part", Text, primary_key=True),
    Column("scope", Text, primary_key=True),
    Column("before_us", BigInteger, nullable=False),
)

expired_runs = Table(
    "expired_runs",
    metadata,
    Column("digest", BigInteger, primary_key=True, autoincrement=False),
    Column("workspace_id", Integer, primary_key=True, autoincrement=False),
    sqlite_with_rowid=False,
)

blobs = Table(
    "blobs",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("workspace_id", Integer, nullable=False),
    Column("digest", LargeBinary, nullable=False),
    Column("children", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("blobs_by_digest", "workspace_id", "digest", unique=True),
)

blob_links = Table(
    "blob_links",
    metadata,
    Column("child_id", BigInteger, primary_key=True, autoincrement=False),
    Column("parent_id", BigInteger, primary_key=True, autoincrement=False),
    sqlite_with_rowid=False,
)

# The search index, `blob_words`, differs between the databases. See store/content/search.py.

call_kinds = Table(
    "call_kinds",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("log_type", Text, nullable=False),
    Column("workspace_id", Integer, nullable=False),
    Column("member_id", Integer),
    Column("key_id", Integer),
    Column("user_identity", Text),
    Column("api_key_name", Text),
    Column("tags", Text),
    Column("route", Text),
    Column("model", Text),
    Column("provider", Text),
    Column("status_code", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("cost_source", Text, nullable=False),
    Column("billed_model", Text),  # null in the kinds of the first release
)

log_counts = Table(
    "log_counts",
    metadata,
    Column("day_us", BigInteger, primary_key=True, autoincrement=False),
    Column("kind_id", BigInteger, primary_key=True, autoincrement=False),
    Column("calls", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

SUMS = (
    *("calls", "cost", "cache_savings", "prompt_tokens", "completion_tokens"),
    *("cache_read_input_tokens", "cache_creation_input_tokens", "reasoning_tokens"),
    *("timed_calls", "response_time_us", "streamed_calls", "ttft_us", "paced_calls", "tokens_per_1000_s"),
    *("notional_cost", "priced_calls"),
)

usage_totals = Table(
    "usage_totals",
    metadata,
    Column("grain", Text, primary_key=True),
    Column("start_us", BigInteger, primary_key=True, autoincrement=False),
    Column("kind_id", BigInteger, primary_key=True, autoincrement=False),
    *(Column(name, BigInteger, nullable=False) for name in SUMS[:-1]),
    Column("priced_calls", BigInteger, nullable=False, server_default="0"),
    Column("response_times", Text, nullable=False),
    Column("ttfts", Text, nullable=False),
    sqlite_with_rowid=False,
)

MONEY_SUMS = ("cost", "cache_savings", "notional_cost")
COUNTED_SUMS = tuple(name for name in SUMS if name not in MONEY_SUMS)

log_blocks = Table(  # see store/summaries
    "log_blocks",
    metadata,
    Column("block", Integer, primary_key=True, autoincrement=False),
    Column("first_us", BigInteger, nullable=False),
    Column("last_us", BigInteger, nullable=False),
    Column("errors", Text, nullable=False),
    Column("kinds", Text, nullable=False),  # of its log rows, packed like `block_ids`
    Column("kind_indexes", Text, nullable=False),
)

block_ids = Table(  # see store/summaries/packing.py
    "block_ids",
    metadata,
    Column("block", Integer, primary_key=True, autoincrement=False),
    Column("name", Text, primary_key=True),  # of a column of `usage_records`
    Column("characters", Text, nullable=False),
    Column("longest", Integer, nullable=False),  # the length of its longest lines
    Column("lowest", LargeBinary, nullable=False),  # of those lines, as bytes so that no collation applies
    Column("highest", LargeBinary, nullable=False),
    Column("lines", Text, nullable=False),
    Column("indexes", Text, nullable=False),
)

run_totals = Table(  # the rows of `sums_query` for each block, by run, workspace and caller
    "run_totals",
    metadata,
    Column("run_id", Text),
    Column("workspace_id", Integer, nullable=False),
    Column("cost_source", Text, nullable=False),
    Column("log_type", Text, nullable=False),
    Column("successes", BigInteger),
    Column("response_times", Text),
    Column("ttfts", Text),
    *(Column(name, BigInteger) for name in COUNTED_SUMS),
    *(Column(f"{name}_{half}", BigInteger) for name in MONEY_SUMS for half in ("high", "low")),
    Column("kind_id", BigInteger, nullable=False),  # of any one of its calls
    Column("block", Integer, nullable=False),
    Column("scope", Integer, nullable=False),  # see store/summaries/run_sums.py
    Index(
        "run_totals_by_block", "block", "scope", "run_id", "workspace_id", "kind_id", "calls", "cost_high", "cost_low"
    ),
    Index("run_totals_by_run", "run_id", "scope"),
)

stored_objects = Table(
    "stored_objects",
    metadata,
    Column("object_id", Text, primary_key=True),
    Column("key_id", Integer, primary_key=True, autoincrement=False),
    Column("provider", Text, nullable=False),
    Column("input_tokens", BigInteger),  # of the response that made it
    Column("output_tokens", BigInteger),
    Column("trial", Text),
    # Only files and batches have these.
    Column("kind", Text),  # null again once it is deleted
    Column("purpose", Text),
    Column("request_id", Text),  # of the call that made it, or its batch
    Column("created_us", BigInteger),
    Column("contents", LargeBinary),  # of a batch's input file
    partial_index("objects_by_key", "key_id", "kind", "created_us", where="kind IS NOT NULL"),
    sqlite_with_rowid=False,
)

open_batches = Table(
    "open_batches",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("workspace_id", Integer, nullable=False),
    Column("member_id", Integer),
    Column("key_id", Integer, nullable=False),
    Column("key_name", Text),
    Column("correlation_id", Text, nullable=False),
    Column("provider", Text, nullable=False),
    Column("batch_id", Text),
    Column("status", Text, nullable=False),
    Column("requests", Integer, nullable=False),
    Column("charged_to", Text, nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in ("held", "created_us", "sent_us", "due_us")),
    Column("details", LargeBinary, nullable=False),
)

ledger_leaves = Table(
    "ledger_leaves",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("leaf", LargeBinary, nullable=False),
    Column("nodes", LargeBinary),
    Column("sequence_number", BigInteger),
    partial_index("leaves_by_sequence", "sequence_number", where="sequence_number IS NOT NULL"),
)

ledger_head = Table(
    "ledger_head",
    metadata,
    Column("size", BigInteger, nullable=False),
    Column("peaks", LargeBinary, nullable=False),
    Column("logged_us", BigInteger, nullable=False),
    Column("sequence_number", BigInteger, nullable=False),
    Column("link_hash", Text, nullable=False),
)

ledger_purges = Table("ledger_purges", metadata, Column("id", RecordId, primary_key=True, autoincrement=False))

statements = Table(
    "statements",
    metadata,
    Column("workspace_id", Integer, primary_key=True, autoincrement=False),
    Column("month", Text, primary_key=True),
    Column("id", BigInteger, nullable=False),  # of the audit row that closed it
    Column("audit_row", Text, nullable=False),
    Column("items", Text, nullable=False),
)

ledger_clock_steps = Table(
    "ledger_clock_steps", metadata, Column("id", RecordId, primary_key=True, autoincrement=False)
)

run_heads = Table(
    "run_heads",
    metadata,
    Column("run", LargeBinary, primary_key=True),
    Column("id", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

ledger_keys = Table(
    "ledger_keys",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("verifier_key", Text, nullable=False),
    Column("checkpoint", Text, nullable=False),
)

sdk_records = Table(
    "sdk_records",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("workspace_id", Integer, nullable=False),
    Column("seq", BigInteger, nullable=False),
    Column("timestamp_us", BigInteger, nullable=False),
    Column("policy_tag", Text, nullable=False),
    Column("agent", Text),
    Column("verdict", Text, nullable=False),
    Column("token_count", Integer, nullable=False),
    Index("sdk_records_by_seq", "workspace_id", "seq", unique=True),
)

scores = Table(
    "scores",
    metadata,
    Column("id", RecordId, primary_key=True, autoincrement=False),
    Column("workspace_id", Integer, nullable=False),  # of what was scored, as are the member and the key
    Column("member_id", Integer),
    Column("key_id", Integer),
    # The fields of `Score`.
    Column("version", Integer, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("request_id", "run_id", "trial", "name")),
    Column("value", Double),
    Column("label", Text, nullable=False),
    Column("by_member", Text, nullable=False),
    Column("by_member_id", Integer, nullable=False),
    Column("by_key", Text, nullable=False),
    Column("by_key_id", Integer, nullable=False),
    Column("by_model", Text, nullable=False),
    Column("is_self_scored", Boolean, nullable=False),
    Index("scores_by_subject", "request_id", "run_id", "trial", "name"),
    Index("scores_by_name", "name"),
)

sdk_clients = Table(
    "sdk_clients",
    metadata,
    Column("workspace_id", Integer, primary_key=True, autoincrement=False),
    Column("client_id", Text, primary_key=True),
    Column("highest_seq", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

systems = Table(
    "systems",
    metadata,
    Column("id", Text, primary_key=True),
    Column("workspace_id", ForeignKey("workspaces.id"), nullable=False),
    Column("name", Text, nullable=False),
    Column("description", Text, nullable=False),
    Column("created_us", BigInteger, nullable=False),
    Column("retired_us", BigInteger),
)
