"""Proxies for streams. Each saves one record, whether the stream is read to the end, closed, dropped or fails."""

import inspect
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Self

from counterfoil_sdk.audit.call import Call, conclude, conclude_async, off_loop


def wrap_stream(call: Call, answer: object) -> Any:
    """Return an auditing proxy if `answer` is a stream, or else None."""
    if isinstance(answer, str | io.IOBase):
        return None
    if isinstance(answer, AsyncIterator):
        return AsyncStream(call, answer)
    if isinstance(answer, Iterator):
        return Stream(call, answer)
    if type(answer).__name__.endswith("StreamManager"):
        return StreamManager(call, answer)
    return None


class _StreamProxy:
    def __init__(self, call: Call, inner: Any) -> None:
        self._call, self._inner = call, inner
        self._open, self._cut = True, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __reduce_ex__(self, protocol: object) -> str:
        raise TypeError("a stream cannot be copied or pickled")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The inner stream's class, so that `isinstance(stream, openai.Stream)` stays true."""
        return type(self._inner)

    def __del__(self) -> None:
        if self._mark_ended():
            self._call.stream_ended(failed=False)

    def _mark_ended(self) -> bool:
        """Mark the stream as ended, and return True only the first time."""
        was_open, self._open = self._open, False
        return was_open


class Stream(_StreamProxy):
    """An auditing proxy for an iterator or a generator."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._advance(next, self._inner)

    def send(self, value: object) -> Any:
        return self._advance(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._advance(getattr(self._inner, "throw", _raise), *error)

    def close(self) -> None:
        try:
            self._close_inner()
        finally:
            self._end()

    def __enter__(self) -> Self:
        self._inner.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> Any:
        try:
            return self._inner.__exit__(kind, error, trace)
        finally:
            self._end(error)

    def _advance(self, step: Callable[..., Any], *args: object) -> Any:
        if self._cut:
            raise StopIteration
        try:
            chunk = step(*args)
        except StopIteration:
            self._end()
            raise
        except BaseException as error:
            self._end(error, failed=error not in args)  # an error thrown in by the reader is not a failure
            raise
        if self._open and not self._call.passes(chunk):
            self._cut = self._mark_ended()
            outcome = self._call.cut()
            try:
                self._close_inner()
            finally:
                conclude(self._call, outcome)
        return chunk

    def _close_inner(self) -> None:
        if close := getattr(self._inner, "close", None):
            close()

    def _end(self, error: BaseException | None = None, failed: bool = False) -> None:
        if self._mark_ended():
            conclude(self._call, self._call.stream_ended(failed), error)


class AsyncStream(_StreamProxy):
    """An auditing proxy for an async iterator or an async generator."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await self._advance(anext, self._inner)

    async def asend(self, value: object) -> Any:
        return await self._advance(self._inner.asend, value)

    async def athrow(self, *error: Any) -> Any:
        return await self._advance(self._inner.athrow, *error)

    async def aclose(self) -> None:
        try:
            await self._close_inner()
        finally:
            await self._end()

    close = aclose

    async def __aenter__(self) -> Self:
        await self._inner.__aenter__()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> Any:
        try:
            return await self._inner.__aexit__(kind, error, trace)
        finally:
            await self._end(error)

    async def _advance(self, step: Callable[..., Awaitable[Any]], *args: object) -> Any:
        if self._cut:
            raise StopAsyncIteration
        try:
            chunk = await step(*args)
        except StopAsyncIteration:
            await self._end()
            raise
        except GeneratorExit:  # this coroutine is being destroyed, and may await nothing
            raise
        except BaseException as error:
            await self._end(error, failed=error not in args)  # an error thrown in by the reader is not a failure
            raise
        if self._open and not self._call.passes(chunk):
            self._cut = self._mark_ended()
            outcome = await off_loop(self._call.cut)
            try:
                await self._close_inner()
            finally:
                await conclude_async(self._call, outcome)
        return chunk

    async def _close_inner(self) -> None:
        close = getattr(self._inner, "aclose", None) or getattr(self._inner, "close", None)
        if close and inspect.isawaitable(closing := close()):
            await closing

    async def _end(self, error: BaseException | None = None, failed: bool = False) -> None:
        if self._mark_ended():
            await conclude_async(self._call, await off_loop(lambda: self._call.stream_ended(failed)), error)


class StreamManager(_StreamProxy):
    """An auditing proxy for the `.stream()` helpers of openai and anthropic.

    Their streams can be read in many ways, such as `text_stream`, but all of them read from `_raw_stream`.
    """

    def __enter__(self) -> Any:
        self._mark_ended()
        try:
            helper = self._inner.__enter__()
        except BaseException as error:
            conclude(self._call, self._call.raised(error), error)
            raise
        self._stream: Any = Stream(self._call, getattr(helper, "_raw_stream", None))
        return self._attach(helper)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> Any:
        try:
            return self._inner.__exit__(kind, error, trace)
        finally:
            self._stream._end(error)

    async def __aenter__(self) -> Any:
        self._mark_ended()
        try:
            helper = await self._inner.__aenter__()
        except BaseException as error:
            await conclude_async(self._call, self._call.raised(error), error)
            raise
        self._stream = AsyncStream(self._call, getattr(helper, "_raw_stream", None))
        return self._attach(helper)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> Any:
        try:
            return await self._inner.__aexit__(kind, error, trace)
        finally:
            await self._stream._end(error)

    def _attach(self, helper: Any) -> Any:
        if self._stream._inner is not None:
            helper._raw_stream = self._stream
        elif self._stream._mark_ended() and (blocked := self._call.answered(object()).blocked):
            raise blocked  # an unknown kind of helper counts as an unreadable answer
        return helper


def _raise(kind: Any, error: BaseException | None = None, trace: object = None) -> None:
    raise error or kind
