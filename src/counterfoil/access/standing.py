"""Where a cap stands in its window, and how that is put to a caller."""

from typing import NamedTuple

from counterfoil import money
from counterfoil.access.accounts import Account
from counterfoil.budget import Cap, Window
from counterfoil.clock import DAY_US, iso
from counterfoil.errors import Rejection


class Standing(NamedTuple):
    cap: Cap
    amount: int
    account: Account
    window: Window

    def spent(self) -> int:
        return self.account.spent_since(self.window.first_day)

    def held(self) -> int:
        return self.account.held_since(self.window.first_day) + self.account.elsewhere

    @property
    def is_strict(self) -> bool:
        return self.cap.budget.mode == "strict"

    def left(self) -> int:
        return self.amount - self.account.spent_since(self.window.first_day)

    def room(self) -> int:
        return self.left() - self.held()

    @property
    def resets_at(self) -> str | None:
        return iso(self.window.next_first_day and self.window.next_first_day * DAY_US)

    @property
    def title(self) -> str:
        """Such as "daily budget of $5.00 for key `ci`"."""
        cap, amount = self.cap, money.digits(self.amount)
        if cap.kind in ("job", "trial"):
            return f"budget of ${amount} for {cap.kind} `{cap.name}`"
        if cap.kind != "run":
            return f"{cap.budget.period} budget of ${amount} for {cap.kind} `{cap.name}`"
        return f"budget of ${amount} for " + (f"run `{cap.name}`" if cap.name else "calls that name no run")

    def refusal(self, needed: int | None = None) -> Rejection:
        facts = f"${money.digits(self.spent())} is spent"
        if needed is None:
            message = f"The {self.title} is used up: {facts}."
        else:
            if held := self.held():
                facts += f", ${money.digits(held)} is held for calls under way"
            message = f"The {self.title} has no room for this call: {facts}, and it needs ${money.digits(needed)}."
        reset = f"It resets at {self.resets_at}." if self.resets_at else "It does not reset by itself."
        code = "user_budget_exceeded" if self.cap.kind == "member" else "budget_exceeded"
        return Rejection(429, code, f"{message} {reset}", headers={"x-should-retry": "false"})
