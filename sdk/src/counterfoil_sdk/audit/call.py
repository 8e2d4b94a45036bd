"""Audits one call: checks its prompt, scans its answer, and saves exactly one record."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from counterfoil_sdk.audit.extraction import (
    AnswerMetadata,
    PromptFinder,
    answer_text,
    argument_metadata,
    stream_text,
    texts_by_path,
)
from counterfoil_sdk.audit.recorder import Labels, Recorder, SaveResult
from counterfoil_sdk.audit.values import Snapshot, prompt_text, rewrite_strings, snapshot
from counterfoil_sdk.delivery.desktop import MAX_RULES, signal
from counterfoil_sdk.delivery.workspace import WorkspaceSetting
from counterfoil_sdk.errors import AnswerBlocked, Blocked, NoReceipt, PromptBlocked, Warnings
from counterfoil_sdk.rules import DEGRADED, RULESET_VERSION, UNREADABLE, Findings, Scanner, StreamScan, ruleset_hash
from counterfoil_sdk.rules.scanner import NOTHING
from counterfoil_sdk.settings import Mode, Settings, effective_mode

T = TypeVar("T")


@dataclass(frozen=True)
class Auditor:
    """The parts of a client that its calls share."""

    settings: Settings
    scanner: Scanner
    recorder: Recorder
    workspace: WorkspaceSetting | None
    warn: Warnings

    def attempt(self, step: Callable[[], T], default: T) -> T:
        """Run a step that calls the application's code. On an error, log only its type, as it could quote the text."""
        try:
            return step()
        except Exception as error:  # noqa: BLE001
            self.warn(f"a prompt or an answer could not be read in full: {type(error).__name__}")
            return default

    def check(self, prompt: Snapshot, tag: str) -> Findings:
        """Scan a prompt. Anything that cannot be read counts as a finding."""
        found = self.attempt(lambda: self.scanner.prompt(prompt_text(prompt.value), tag), UNREADABLE)
        return found | UNREADABLE if prompt.unreadable else found

    def signals(self, prompt: Snapshot, answer: str) -> set[str]:
        return self.attempt(lambda: set(self.scanner.pii_signals(f"{prompt_text(prompt.value)}\n\n{answer}")), set())


class Outcome(NamedTuple):
    """The saved record of a finished call, and the exception to raise if the call was blocked."""

    saved: SaveResult
    blocked: Blocked | None = None


class Call:
    """The state of one audited call, from its arguments to its record."""

    def __init__(
        self, auditor: Auditor, labels: Labels, finder: PromptFinder, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.auditor, self._labels, self._tag = auditor, labels, labels.tag
        self.args, self.kwargs = list(args), kwargs
        self._slot = finder.find(self.args, kwargs)
        if self._slot is None and (args or kwargs):
            auditor.warn("no argument of a call looks like a prompt, so none is checked or hashed: set prompt_arg")
        # Copy it now, because the function may append to the list of messages.
        self._prompt = snapshot(self._slot[0][self._slot[1]] if self._slot else "")
        self._metadata = argument_metadata(kwargs)
        self._answer_metadata = AnswerMetadata()
        self._decision: str | None = None
        self._found = self._prompt_findings = NOTHING
        self._chunks: list[Any] = []
        self._scans: dict[str, StreamScan] = {}
        self._only_bytes = True
        self._coverage = NOTHING

    def admit(self, local: Mode | None) -> Outcome | None:
        """Check the prompt, redacting it if the mode says so. Return an outcome if the function must not run."""
        self.auditor.recorder.require_room()
        workspace = self.auditor.workspace.mode() if self.auditor.workspace else None
        mode = effective_mode(local, workspace)
        if mode == "observe":
            return None
        self._found = self._prompt_findings = self.auditor.check(self._prompt, self._tag)
        if not self._found:
            self._decision = "allowed"
        elif mode == "redact" and self.auditor.attempt(self._redact, False):
            self._decision = "redacted"
        else:
            self._decision = "blocked_by_org_policy" if workspace == "block" and local != "block" else "blocked"
            return self._end("blocked", Snapshot(""), "", PromptBlocked)
        return None

    def answered(self, answer: object) -> Outcome:
        self.auditor.attempt(lambda: self._answer_metadata.read(answer), None)
        copied = snapshot(answer)
        text = answer_text(copied.value)
        found = self._scan(text, _coverage(copied))
        if self.auditor.settings.response_scan == "block" and (found or copied.unreadable):
            self._decision = "blocked_response"
            return self._end("response_blocked", copied, text, AnswerBlocked)
        return self._end("interaction", copied, text)

    def raised(self, error: BaseException) -> Outcome:
        message = self.auditor.attempt(lambda: str(error), "")
        return self._end("exception", Snapshot(message), message)

    def passes(self, chunk: object) -> bool:
        """Accept a stream's chunk, or return False if it must be withheld and the stream ended with `cut`."""
        self.auditor.attempt(lambda: self._answer_metadata.read(chunk), None)
        copied = snapshot(chunk)
        if self.auditor.settings.response_scan == "block":
            found = UNREADABLE if copied.unreadable else self.auditor.attempt(lambda: self._feed(copied), UNREADABLE)
            if found:
                self._found |= found
                return False
        if copied.unreadable or copied.partial:
            self._coverage = DEGRADED
        self._only_bytes &= isinstance(chunk, bytes)
        self._chunks.append(copied.value)
        return True

    def cut(self) -> Outcome:
        self._decision = "response_truncated" if self._chunks else "blocked_response"
        return self._end("stream" if self._chunks else "response_blocked", *self._streamed(), AnswerBlocked)

    def stream_ended(self, failed: bool) -> Outcome:
        """Save a record that commits to the chunks that the application received, however the stream ended."""
        copied, text = self._streamed()
        self._scan(text, self._coverage)
        return self._end("exception" if failed else "stream", copied, text)

    def _redact(self) -> bool:
        """Redact the prompt in the arguments, and return whether it is now clean."""
        if self._slot is None or self._prompt.unreadable:
            return False
        container, key = self._slot
        container[key] = rewrite_strings(container[key], lambda text: self.auditor.scanner.redact(text, self._tag))
        return not self.auditor.check(snapshot(container[key]), self._tag)

    def _feed(self, chunk: Snapshot) -> Findings:
        found = NOTHING
        for path, text in texts_by_path(chunk.value):
            if path not in self._scans:
                self._scans[path] = self.auditor.scanner.stream(self._tag)
            found |= self._scans[path].feed(text)
        return found

    def _streamed(self) -> tuple[Snapshot, str]:
        if not all(isinstance(chunk, str) for chunk in self._chunks):
            return Snapshot(self._chunks), stream_text(self._chunks)
        text = "".join(self._chunks)
        if self._only_bytes:  # a character may be split across two chunks
            text = text.encode(errors="surrogateescape").decode(errors="surrogateescape")
        return Snapshot(text), text

    def _scan(self, text: str, coverage: Findings) -> Findings:
        if self.auditor.settings.response_scan == "off":
            return NOTHING
        found = self.auditor.attempt(lambda: self.auditor.scanner.answer(text, self._tag), UNREADABLE)
        if found and self._decision != "redacted":
            self._decision = "response_flagged"
        if found or coverage:
            self._found |= found | coverage
        return found

    def _end(self, event_type: str, answer: Snapshot, text: str, stop: type[Blocked] | None = None) -> Outcome:
        auditor, found = self.auditor, self._found
        if self._decision == "redacted" and event_type != "exception":
            event_type = "redacted"
        metadata = self._metadata | self._answer_metadata.metadata() | _decision_metadata(self._decision, found)
        signals = sorted(auditor.signals(self._prompt, text).union(self._prompt_findings.signals))
        saved = auditor.recorder.save(self._labels, event_type, self._prompt.encoded, answer.encoded, signals, metadata)
        if stop is None:
            return Outcome(saved)
        details = {"reason": found.reason, "rules": found.rules[:MAX_RULES], "decision": self._decision}
        signal(auditor.settings, "policy_breach", self._tag, **details)
        return Outcome(saved, stop(self._tag, found.reason, found.rules))


def _coverage(answer: Snapshot) -> Findings:
    return UNREADABLE if answer.unreadable else DEGRADED if answer.partial else NOTHING


def _decision_metadata(decision: str | None, found: Findings) -> dict[str, Any]:
    metadata: dict[str, Any] = {"decision": decision, "policy_rules": []} if decision else {}
    if found:
        metadata |= {
            "policy_rules": list(found.rules),
            "ruleset_version": RULESET_VERSION,
            "ruleset_hash": ruleset_hash(),
        }
        if decision not in (None, "allowed"):
            metadata["blocked_reason"] = found.reason
    return metadata


def conclude(call: Call, outcome: Outcome, error: BaseException | None = None) -> None:
    """Wait for the receipt if one is required, and raise if the call was blocked.

    `error` is an exception that the application is about to get. It and a block both take priority over NoReceipt, and
    an interruption such as KeyboardInterrupt does not wait for a receipt.
    """
    try:
        if error is None or isinstance(error, Exception):
            call.auditor.recorder.confirm(outcome.saved)
    except NoReceipt as missing:
        _raise_or_note(missing, outcome.blocked or error)
    if outcome.blocked:
        raise outcome.blocked


async def conclude_async(call: Call, outcome: Outcome, error: BaseException | None = None) -> None:
    try:
        if error is None or isinstance(error, Exception):
            await call.auditor.recorder.confirm_async(outcome.saved)
    except NoReceipt as missing:
        _raise_or_note(missing, outcome.blocked or error)
    if outcome.blocked:
        raise outcome.blocked


async def off_loop(step: Callable[[], T]) -> T:
    """Run scanning or disk work in a thread. The step finishes even if the task is cancelled."""
    import asyncio

    try:
        running = asyncio.get_running_loop().run_in_executor(None, step)
    except RuntimeError:  # the loop is shutting down, or is not asyncio's
        return step()
    return await asyncio.shield(running)


def _raise_or_note(missing: NoReceipt, pending: BaseException | None) -> None:
    if pending is None:
        raise missing
    pending.add_note(f"counterfoil: {missing}")
