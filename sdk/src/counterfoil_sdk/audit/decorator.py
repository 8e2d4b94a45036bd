"""The wrappers behind `AuditClient.audit`."""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from counterfoil_sdk.audit.call import Call, conclude, conclude_async, off_loop
from counterfoil_sdk.audit.streams import AsyncStream, wrap_stream
from counterfoil_sdk.settings import Mode

NewCall = Callable[[tuple[Any, ...], dict[str, Any]], Call]


def audited(function: Callable[..., Any], new_call: NewCall, mode: Mode | None) -> Callable[..., Any]:
    """Wrap a function, coroutine, generator or async generator in one of the same kind, as frameworks check it."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        call = new_call(args, kwargs)
        if outcome := call.admit(mode):
            conclude(call, outcome)
        try:
            answer = function(*call.args, **call.kwargs)
        except BaseException as error:
            conclude(call, call.raised(error), error)
            raise
        if inspect.iscoroutine(answer):
            return _awaited(call, lambda: answer)
        if (stream := wrap_stream(call, answer)) is not None:
            return stream
        conclude(call, call.answered(answer))
        return answer

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from plain(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        call = await _admitted(new_call(args, kwargs), mode)
        return await _awaited(call, lambda: function(*call.args, **call.kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call = await _admitted(new_call(args, kwargs), mode)
        stream = AsyncStream(call, function(*call.args, **call.kwargs))
        step = stream.asend(None)
        while True:
            try:
                chunk = await step
            except StopAsyncIteration:
                return
            try:
                step = stream.asend((yield chunk))
            except GeneratorExit:
                await stream.aclose()
                raise
            except BaseException as error:  # noqa: BLE001 - thrown in by the reader, for the function to handle
                step = stream.athrow(error)

    kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.isasyncgenfunction, async_generator),
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
    ]
    bodies = (function, type(function).__call__)
    wrapper = next((wrapper for is_kind, wrapper in kinds if any(map(is_kind, bodies))), plain)
    return functools.wraps(function)(wrapper)


async def _admitted(call: Call, mode: Mode | None) -> Call:
    if outcome := await off_loop(lambda: call.admit(mode)):
        await conclude_async(call, outcome)
    return call


async def _awaited(call: Call, run: Callable[[], Awaitable[Any]]) -> Any:
    try:
        answer = await run()
    except Exception as error:
        await conclude_async(call, await off_loop(functools.partial(call.raised, error)), error)
        raise
    except BaseException as error:
        call.raised(error)  # cancelled or destroyed, so nothing more may be awaited
        raise
    if (stream := wrap_stream(call, answer)) is not None:
        return stream
    await conclude_async(call, await off_loop(lambda: call.answered(answer)))
    return answer
