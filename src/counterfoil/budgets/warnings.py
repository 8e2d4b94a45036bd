"""Warns when spend reaches 80% and 100% of a cap."""

from collections.abc import Callable

from counterfoil.budgets.accounts import BudgetStatus
from counterfoil.core import money
from counterfoil.core.clock import iso, now_us
from counterfoil.wire.jsontext import JsonObject

_NEARLY, _FULLY = 80, 100


class BudgetWarnings:
    """Sends one event for each threshold that a cap's spend crosses. If `send` is None, it does nothing."""

    def __init__(self, send: Callable[[JsonObject], None] | None) -> None:
        self._send = send

    def after_spending(self, status: BudgetStatus, cost: int) -> None:
        if self._send is not None and cost:
            spent = status.spent()
            for percent in (_NEARLY, _FULLY):
                if (spent - cost) * 100 < status.amount * percent <= spent * 100:
                    self._warn(status, percent)

    def after_refusing(self, status: BudgetStatus) -> None:
        """Warn that a strict cap is used up. It refuses calls a little before 100%, which it may never reach."""
        if status.spent() * 100 >= status.amount * _NEARLY:
            self._warn(status, _FULLY)

    def _warn(self, status: BudgetStatus, percent: int) -> None:
        warning = status.window, status.amount, percent
        if self._send is None or status.account.last_warning == warning:
            return
        status.account.last_warning = warning
        spent, state = status.spent(), "is used up" if percent == _FULLY else f"has passed {percent}%"
        self._send(
            {
                "event": "budget_threshold",
                "threshold_percent": percent,
                "scope": status.cap.kind,
                "name": status.cap.name,
                "budget_usd": money.to_usd(status.amount),
                "spend_usd": money.to_usd(spent),
                "budget_period": status.cap.budget.period,
                "resets_at": status.resets_at,
                "timestamp": iso(now_us()),
                "text": _without_markup(f"The {status.description} {state} (${money.format_usd(spent)})."),
            }
        )


def _without_markup(text: str) -> str:
    """Escape `<…>`, which chat services read as a link or a mention. Run names come from clients."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
