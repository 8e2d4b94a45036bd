"""Nodes take their steps in any order, and may never take the next."""

import time

from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.budgets.accounts import Account, BudgetStatus
from counterfoil.budgets.allocation import Allocation, divide
from counterfoil.core.budget import AccountId, Budget, Cap, Spent, Window

CAP = Cap("key", "shared", AccountId("key:1", 0), Budget(1000))


class Node:
    def __init__(self, rows, recorded):
        self.rows, self.recorded = rows, recorded
        self.allocation = Allocation(BudgetStatus(CAP, 1000, Account(), Window(0, None)), day=1)
        self.reservations, self.journal, self.written_until = [], [], 0.0
        self.request = self.result = None

    def call(self, amount):
        if self.allocation.spare < amount:
            return self.allocation.pending.append(amount)
        self.allocation.draw(amount)
        return self.reservations.append(amount)

    def end(self, amount):
        if self.reservations:
            cost = min(reserved := self.reservations.pop(0), amount)
            self.journal.append(cost)
            self.allocation.draw(cost - reserved)
            self.allocation.close(cost)

    def drain(self, _):
        self.recorded += self.journal
        self.journal, self.written_until = [], time.monotonic()

    def sync(self, amount):
        """The next of a round's three steps. Now and then its answer is lost."""
        if self.request is None:
            self.request = self.allocation.request(self.written_until, is_in_use=amount > 10)
        elif self.result is None:
            others = [row for node, row in self.rows.items() if node is not self]
            spent = [Spent(CAP.account, 1, sum(self.recorded), 0, 0)]
            self.result = divide(self.request, [self.request.row], others, spent)
            self.rows[self] = self.result.row
        else:
            if amount % 10:
                self.allocation.apply(self.request, self.result)
            self.request = self.result = None

    def ask_and_call(self, amount):
        self.call(amount)
        for _ in range(3):
            self.sync(11)
        self.call(amount)


STEPS = st.sampled_from([Node.call, Node.end, Node.drain, Node.sync, Node.sync, Node.ask_and_call])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 2), STEPS, st.integers(1, 300)), min_size=40, max_size=120))
def test_what_all_nodes_have_spent_and_may_still_spend_is_within_the_cap(steps):
    rows, recorded = {}, []
    nodes = [Node(rows, recorded) for _ in range(3)]
    for number, step, amount in steps:
        step(nodes[number], amount)
        unrecorded = [sum(node.journal) + sum(node.reservations) + node.allocation.spare for node in nodes]
        assert sum(recorded) + sum(unrecorded) <= 1000


def test_a_node_alone_can_spend_it_all():
    node = Node({}, [])
    while sum(node.reservations) < 1000:
        before = len(node.reservations)
        node.ask_and_call(100)
        assert len(node.reservations) > before
