"""Bounds a request's input by what the provider counted for the conversation's earlier turns.

Counting each byte as a token holds about four times too much, which matters once a cap is nearly spent.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable

from counterfoil.wire.input_bound import TOOL_PROMPT_TOKENS, split_parts, token_bound
from counterfoil.wire.request import ModelRequest

Outline = Counter[int]  # a hash of each part of a request

_MAX_CALLERS = 256
_TURNS_PER_CALLER = 4
_MAX_PARTS = 2000


class PromptTokenCache:
    def __init__(self) -> None:
        self._turns: OrderedDict[Hashable, deque[tuple[Outline, int]]] = OrderedDict()

    def bound(self, caller: Hashable, request: ModelRequest, image_tokens: int) -> tuple[Outline, int | None]:
        """The request's outline, and the closest bound that an earlier turn gives, if there was one."""
        parts = split_parts(request)
        outline = Outline({hash(part): count for part, count in parts.items()})
        bounds = []
        for earlier, counted in self._turns.get(caller, ()):
            new = [(part, count - earlier[hash(part)]) for part, count in parts.items() if count > earlier[hash(part)]]
            added = sum(count * (token_bound(text, image_tokens) + len(name)) for (name, text), count in new)
            bounds.append(counted + added + TOOL_PROMPT_TOKENS * any(name == "tools" for (name, _), _ in new))
        return outline, min(bounds, default=None)

    def learn(self, caller: Hashable, outline: Outline, counted: int) -> None:
        if len(outline) > _MAX_PARTS:
            return
        self._turns.setdefault(caller, deque(maxlen=_TURNS_PER_CALLER)).append((outline, counted))
        self._turns.move_to_end(caller)
        if len(self._turns) > _MAX_CALLERS:
            self._turns.popitem(last=False)
