"""The audit client, which is the SDK's main entry point, and the wrappers behind its decorator."""

import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from typing import Any, ParamSpec, Self, TypeVar, Unpack, overload

from counterfoil_sdk import fields
from counterfoil_sdk.audit.call import Auditor, Call, conclude, conclude_async, off_loop
from counterfoil_sdk.audit.extraction import AnswerMetadata, PromptFinder, answer_text
from counterfoil_sdk.audit.recorder import Labels, Recorder, SaveResult
from counterfoil_sdk.audit.streams import AsyncStream, wrap_stream
from counterfoil_sdk.audit.values import snapshot
from counterfoil_sdk.delivery.workspace import WorkspaceSetting
from counterfoil_sdk.errors import Warnings
from counterfoil_sdk.rules import Findings, Scanner, is_known_tag, load_classifier
from counterfoil_sdk.settings import MODES, Mode, Options, Settings, load_settings, one_of

P = ParamSpec("P")
R = TypeVar("R")

NewCall = Callable[[tuple[Any, ...], dict[str, Any]], Call]


class AuditClient:
    """Records model calls without their content. Create one, and share it between threads, tasks and forks."""

    def __init__(self, api_key: str | None = None, **options: Unpack[Options]) -> None:
        self.settings = settings = load_settings({"api_key": api_key, **options})
        if settings.audit_required and not settings.api_key:
            raise ValueError("audit_required needs an API key: set COUNTERFOIL_API_KEY")
        scanner, warn = build_scanner(settings), Warnings()
        self._recorder = recorder = Recorder(settings, warn)
        follows_workspace = settings.api_key and settings.org_policy
        workspace = WorkspaceSetting(settings, recorder.spool, warn) if follows_workspace else None
        self._auditor = Auditor(settings, scanner, recorder, workspace, warn)
        if settings.api_key:
            recorder.sender.start()
        else:
            warn("there is no API key, so the rules run but no record is kept: set COUNTERFOIL_API_KEY")
        # Decorated functions and open streams hold the auditor, so the threads last as long as any of them.
        for part in filter(None, (recorder.sender, workspace)):
            weakref.finalize(self._auditor, part.stop).atexit = False  # type: ignore[attr-defined]

    @overload
    def audit(self, policy: Callable[P, R], /) -> Callable[P, R]: ...

    @overload
    def audit(
        self,
        policy: str = "default",
        agent: str | None = None,
        mode: Mode | None = None,
        system_id: str | None = None,
        prompt_arg: str | None = None,
    ) -> Callable[[Callable[P, R]], Callable[P, R]]: ...

    def audit(
        self,
        policy: Any = "default",
        agent: str | None = None,
        mode: Mode | None = None,
        system_id: str | None = None,
        prompt_arg: str | None = None,
    ) -> Any:
        """Return a decorator that saves one record for each call of a function, a coroutine or a generator."""
        if callable(policy):
            return self.audit()(policy)
        auditor = self._auditor
        try:
            fields.policy_tag(policy)
        except ValueError as error:
            auditor.warn(f"the tag {policy!r:.64} is replaced by 'default': {error}")
            policy = "default"
        labels = self._labels(policy, agent, system_id)
        local = self.settings.mode if mode is None else one_of(MODES, mode)

        def decorate(function: Any) -> Any:
            if isinstance(function, staticmethod | classmethod):
                return type(function)(decorate(function.__func__))
            finder = PromptFinder(function, prompt_arg)
            return audited(function, lambda args, kwargs: Call(auditor, labels, finder, args, kwargs), local)

        return decorate

    def log_interaction(
        self,
        prompt: object,
        response: object,
        policy: str = "default",
        agent: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        event_type: str = "interaction",
        system_id: str | None = None,
    ) -> dict[str, Any]:
        """Record a call that has already happened. With `audit_required`, return the backend's receipt."""
        labels = self._labels(policy, agent, system_id, metadata)
        return self._recorder.confirm(self._log(prompt, response, labels, event_type, metadata))

    async def log_interaction_async(
        self,
        prompt: object,
        response: object,
        policy: str = "default",
        agent: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        event_type: str = "interaction",
        system_id: str | None = None,
    ) -> dict[str, Any]:
        """Do the same as `log_interaction`, without blocking the event loop."""
        labels = self._labels(policy, agent, system_id, metadata)
        saved = await off_loop(lambda: self._log(prompt, response, labels, event_type, metadata))
        return await self._recorder.confirm_async(saved)

    @property
    def lost_records(self) -> int:
        """The number of this client's records that could not be saved."""
        return self._recorder.lost_records

    def check(self, prompt: object, policy: str = "default") -> Findings:
        """Return the rules that a prompt matches. Nothing is recorded or sent."""
        return self._auditor.check(snapshot(prompt), fields.policy_tag(policy))

    def flush(self, timeout: float = 10) -> bool:
        """Send the waiting records now. Return False if an attempt fails or `timeout` seconds pass first."""
        return not self.settings.api_key or self._recorder.sender.flush(timeout)

    def close(self) -> None:
        """Deliver what can be sent within `exit_timeout`, and stop the threads. A later call restarts them."""
        if self._auditor.workspace:
            self._auditor.workspace.stop()
        delivered = self.flush(self.settings.exit_timeout)
        self._recorder.sender.stop(wait=1 if delivered else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _labels(
        self, policy: str, agent: str | None, system_id: str | None, given: Mapping[str, Any] | None = None
    ) -> Labels:
        tag, metadata = fields.policy_tag(policy), {}
        if not is_known_tag(tag):
            self._auditor.warn(f"the tag {tag!r} is not a known one, so only the rules of 'default' apply")
        if policy != tag and fields.is_valid("policy_tag_raw", policy):
            metadata["policy_tag_raw"] = policy
        if system_id is not None:
            metadata["system_id"] = fields.system_id(system_id)
        elif self.settings.system_id and not fields.is_valid("system_id", (given or {}).get("system_id")):
            metadata["system_id"] = self.settings.system_id
        return Labels(tag, None if agent is None else fields.validate("agent", agent), metadata)

    def _log(
        self, prompt: object, response: object, labels: Labels, event_type: str, metadata: Mapping[str, Any] | None
    ) -> SaveResult:
        fields.validate("event_type", event_type)
        self._recorder.require_room()
        prompt_copy, answer_copy, found = snapshot(prompt), snapshot(response), AnswerMetadata()
        self._auditor.attempt(lambda: found.read(response), None)
        signals = sorted(self._auditor.signals(prompt_copy, answer_text(answer_copy.value)))
        merged = found.metadata() | dict(metadata or {})
        return self._recorder.save(labels, event_type, prompt_copy.encoded, answer_copy.encoded, signals, merged)


def build_scanner(settings: Settings) -> Scanner:
    classifier = settings.injection_classifier
    if isinstance(classifier, str):
        classifier = load_classifier(classifier)
    return Scanner(presidio_model=settings.presidio_model, injection_classifier=classifier)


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
