"""The `[logging]` settings. The API can change those that the file does not set."""

from typing import Annotated

from msgspec import Meta, Struct

from counterfoil.config.toml import OptionalRate, Rate, Switch

MAX_DAYS = 36_500
_DAYS = f"a whole number of days up to {MAX_DAYS}, or 0 for ever"

Days = Annotated[int, Meta(ge=0, le=MAX_DAYS, description=_DAYS)]
OwnDays = Annotated[Days | None, Meta(description=_DAYS)]  # None follows log_retention_days
_Bytes = Annotated[int, Meta(ge=0, le=2**40, description="a number of bytes, or 0 for no limit")]


class LoggingSettings(Struct, frozen=True):
    """What is logged of each call, what is masked, and how long records are kept."""

    log_input_output: Switch = False
    sampling_rate: Rate = 1.0
    audit_sampling_rate: OptionalRate = None  # accepted because API clients send it, but has no effect
    verbose_routing_logs: Switch = False  # adds smart routing's signals and candidates to a row
    log_raw_stream: Switch = False
    max_logged_body_bytes: _Bytes = 1 << 20
    mask_sensitive_data: Switch = True
    sensitive_keys: Annotated[
        str,
        Meta(
            max_length=2000,
            pattern=r"\A[^\x00\ud800-\udfff]*\Z",
            description='field names in one string of up to 2000 characters, such as "ssn, card_number"',
        ),
    ] = ""

    log_retention_days: Days = 30
    audit_retention_days: OwnDays = 0
    mcp_retention_days: OwnDays = None
    web_search_retention_days: OwnDays = None
    judge_retention_days: OwnDays = None
    body_retention_days: OwnDays = None
    totals_retention_days: Days = 0

    def retention_days(self, log_type: str) -> int:
        """Return how many days records of this type are kept. 0 means for ever."""
        own: int | None = getattr(self, f"{log_type}_retention_days", None)
        return self.log_retention_days if own is None else own
