"""Content-blind audit records for model calls."""

from counterfoil_sdk.audit.client import AuditClient
from counterfoil_sdk.errors import AnswerBlocked, Blocked, CounterfoilError, NoReceipt, PromptBlocked

__version__ = "0.1.0"
__all__ = ["AnswerBlocked", "AuditClient", "Blocked", "CounterfoilError", "NoReceipt", "PromptBlocked"]
