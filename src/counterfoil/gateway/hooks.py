"""The points at which a feature attaches to a call, without the pipeline knowing it."""

from collections.abc import Sequence

from counterfoil.core.errors import HttpError
from counterfoil.gateway.exchange import Exchange
from counterfoil.gateway.types import Call, ObservedResponse, Plan


class CallHook:
    """A feature of the gateway. Override the methods that it needs. Hooks run in the order that the pipeline got them.

    Requests that the gateway makes by itself, such as the judge's, run no hooks.
    """

    async def answer(self, call: Call) -> ObservedResponse | None:
        """Return a response to answer the call without a provider or a record, or None to let it go on.

        Runs once the call is admitted, before its body is read.
        """
        return None

    async def plan(self, call: Call, plan: Plan) -> Plan:
        """Return the plan, changed or not, or raise `HttpError` to refuse the call.

        Runs once the body is read. A hook that sets `targets` has routed the call, so later hooks are not asked.
        """
        return plan

    def before_attempt(self, exchange: Exchange) -> None:
        """Runs before each attempt, whose money is not reserved yet. The exchange fills as its response arrives."""

    def before_record(self, call: Call, exchange: Exchange | None, error: HttpError | None) -> None:
        """Runs however the call ends, before its record is written and before the client has its last byte.

        `exchange` is the last attempt's, or None if the call was refused before it had one.
        """

    def close(self) -> None:
        """Runs when the gateway stops, after all calls have ended."""


def overriding(hooks: Sequence[CallHook], method: str) -> list[CallHook]:
    """Return the hooks that define a method, so that calls do not pay for the empty ones."""
    return [hook for hook in hooks if getattr(type(hook), method) is not getattr(CallHook, method)]
