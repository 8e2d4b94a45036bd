"""Warns when spend reaches 80% and 100% of a cap."""

from collections.abc import Callable

from counterfoil.budgets.accounts import BudgetStatus
from counterfoil.core import money
from counterfoil.core.clock import iso, now_us
from counterfoil.wire.jsontext import JsonObject

_NEARLY, _FULLY = 80, 100


class BudgetWarnings:
    def __init__(self, send: Callable[[JsonObject], None] | None) -> None:
        self._send = send

    def after_spending(self, standing: BudgetStatus, cost: int) -> None:
        if self._send is not None and cost:
            spent = standing.spent()
            for percent in (_NEARLY, _FULLY):
                if (spent - cost) * 100 < standing.amount * percent <= spent * 100:
                    self._warn(standing, percent)

    def after_refusing(self, standing: BudgetStatus) -> None:
        """A strict cap starts to refuse calls a little before it is reached, and may never be."""
        if standing.spent() * 100 >= standing.amount * _NEARLY:
            self._warn(standing, _FULLY)

    def _warn(self, standing: BudgetStatus, percent: int) -> None:
        warning = standing.window, standing.amount, percent
        if self._send is None or standing.account.last_warning == warning:
            return
        standing.account.last_warning = warning
        spent, state = standing.spent(), "is used up" if percent == _FULLY else f"has passed {percent}%"
        self._send(
            {
                "event": "budget_threshold",
                "threshold_percent": percent,
                "scope": standing.cap.kind,
                "name": standing.cap.name,
                "budget_usd": money.to_usd(standing.amount),
                "spend_usd": money.to_usd(spent),
                "budget_period": standing.cap.budget.period,
                "resets_at": standing.resets_at,
                "timestamp": iso(now_us()),
                "text": _without_markup(f"The {standing.title} {state} (${money.format_usd(spent)})."),
            }
        )


def _without_markup(text: str) -> str:
    """Chat services read `<…>` as a link or a mention, and a client names its own runs."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
