"""What the application sees when a call ends: a block, its own error, or a missing receipt, in that order."""

from collections.abc import Callable
from typing import TypeVar

from counterfoil_sdk.audit.call import Call, Outcome
from counterfoil_sdk.errors import NoReceipt

T = TypeVar("T")


def conclude(call: Call, ending: Outcome, error: BaseException | None = None) -> None:
    """`error` is on its way to the application already. An interruption does not wait for a receipt."""
    try:
        if error is None or isinstance(error, Exception):
            call.auditor.recorder.confirm(ending.saved)
    except NoReceipt as missing:
        _report(missing, ending.blocked or error)
    if ending.blocked:
        raise ending.blocked


async def conclude_async(call: Call, ending: Outcome, error: BaseException | None = None) -> None:
    try:
        if error is None or isinstance(error, Exception):
            await call.auditor.recorder.confirm_async(ending.saved)
    except NoReceipt as missing:
        _report(missing, ending.blocked or error)
    if ending.blocked:
        raise ending.blocked


async def off_loop(step: Callable[[], T]) -> T:
    """Keeps scanning and the disk out of the event loop. The step finishes even if the task is cancelled."""
    import asyncio

    try:
        running = asyncio.get_running_loop().run_in_executor(None, step)
    except RuntimeError:  # the loop is shutting down, or is not asyncio's
        return step()
    return await asyncio.shield(running)


def _report(missing: NoReceipt, louder: BaseException | None) -> None:
    if louder is None:
        raise missing
    louder.add_note(f"counterfoil: {missing}")
