"""What the settings pages call each setting."""

from counterfoil.console.editing import Field, choice

_AS_ROWS = "As for rows"

BODIES = (
    Field("log_input_output", "Keep bodies", "switch", "Without them, a row still has its tokens, cost and headers."),
    Field("mask_sensitive_data", "Mask sensitive data", "switch", "Hides credentials in headers, bodies and tools."),
    Field("log_raw_stream", "Keep raw streams", "switch", "The events as they came, which take far more room."),
    Field("verbose_routing_logs", "Explain smart routing", "switch", "Adds its signals and candidates to a row."),
    Field("sampling_rate", "Share of bodies kept", "fraction", "From 0 to 1."),
    Field("max_logged_body_bytes", "Largest body in bytes", "whole", "0 is no limit."),
    Field("sensitive_keys", "More fields to mask", "long", "Their names, with commas between."),
)
RETENTION = (
    Field("log_retention_days", "Rows", "whole"),
    Field("body_retention_days", "Bodies", "whole", blank=_AS_ROWS),
    Field("audit_retention_days", "Audit rows", "whole", blank=_AS_ROWS),
    Field("mcp_retention_days", "MCP calls", "whole", blank=_AS_ROWS),
    Field("web_search_retention_days", "Web searches", "whole", blank=_AS_ROWS),
    Field("judge_retention_days", "Judge calls", "whole", blank=_AS_ROWS),
    Field("totals_retention_days", "Usage totals", "whole"),
)
TRACING = (
    Field("host", "Address", hint="With https:// in front. A new one needs the secret key again."),
    Field("public_key", "Public key", blank="pk-lf-…"),
    Field(
        "secret_key", "Secret key", "password", "It is stored encrypted, and never shown. Leave it blank to keep it."
    ),
    Field("enabled", "Send traces", "switch"),
)
POLICY = (
    choice("sdk_enforcement", "What the SDK does", ("observe", "redact", "block"), blank="as its own code says"),
    Field("max_token_threshold", "Most tokens in a record", "whole", "A record with more is a breach."),
    Field("pii_detection", "Signs of sensitive data are a breach", "switch"),
)
POLICY_NOTES = (
    choice("enforcement_mode", "Enforcement mode", ("block", "flag", "monitor")),
    choice("confidence_threshold", "Confidence threshold", ("high", "balanced", "low")),
    choice("notify_on_breach", "Notify on breach", ("immediate", "digest", "none")),
    Field("prompt_injection", "Prompt injection", "switch"),
    Field("regulated_data_mode", "Regulated data mode", "switch"),
)
