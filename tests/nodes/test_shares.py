"""Nodes take their steps in any order, and may never take the next."""

import time

from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.budgets.accounts import Account, BudgetStatus
from counterfoil.budgets.allocation import Allocation, divide
from counterfoil.core.budget import AccountId, Budget, Cap, Spent, Window

CAP = Cap("key", "shared", AccountId("key:1", 0), Budget(1000))


class Node:
    def __init__(self, claims, on_record):
        self.claims, self.on_record = claims, on_record
        self.share = Allocation(BudgetStatus(CAP, 1000, Account(), Window(0, None)), day=1)
        self.holds, self.journal, self.written_until = [], [], 0.0
        self.request = self.answer = None

    def call(self, amount):
        if self.share.slack < amount:
            return self.share.wants.append(amount)
        self.share.draw(amount)
        return self.holds.append(amount)

    def end(self, amount):
        if self.holds:
            cost = min(held := self.holds.pop(0), amount)
            self.journal.append(cost)
            self.share.draw(cost - held)
            self.share.close(cost)

    def drain(self, _):
        self.on_record += self.journal
        self.journal, self.written_until = [], time.monotonic()

    def confer(self, amount):
        """The next of a round's three steps. Now and then its answer is lost."""
        if self.request is None:
            self.request = self.share.request(self.written_until, is_in_use=amount > 10)
        elif self.answer is None:
            others = [claim for node, claim in self.claims.items() if node is not self]
            spent = [Spent(CAP.account, 1, sum(self.on_record), 0, 0)]
            self.answer = divide(self.request, [self.request.claim], others, spent)
            self.claims[self] = self.answer.claim
        else:
            if amount % 10:
                self.share.apply(self.request, self.answer)
            self.request = self.answer = None

    def ask_and_call(self, amount):
        self.call(amount)
        for _ in range(3):
            self.confer(11)
        self.call(amount)


STEPS = st.sampled_from([Node.call, Node.end, Node.drain, Node.confer, Node.confer, Node.ask_and_call])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 2), STEPS, st.integers(1, 300)), min_size=40, max_size=120))
def test_what_all_nodes_have_spent_and_may_still_spend_is_within_the_cap(steps):
    claims, on_record = {}, []
    nodes = [Node(claims, on_record) for _ in range(3)]
    for number, step, amount in steps:
        step(nodes[number], amount)
        unrecorded = [sum(node.journal) + sum(node.holds) + node.share.slack for node in nodes]
        assert sum(on_record) + sum(unrecorded) <= 1000


def test_a_node_alone_can_spend_it_all():
    node = Node({}, [])
    while sum(node.holds) < 1000:
        before = len(node.holds)
        node.ask_and_call(100)
        assert len(node.holds) > before
