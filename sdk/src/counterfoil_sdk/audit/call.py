"""One audited call: the check of its prompt, the scan of its answer, and its one record."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from counterfoil_sdk.audit.answers import answer_text, placed_texts, stream_text
from counterfoil_sdk.audit.arguments import PromptFinder, argument_metadata
from counterfoil_sdk.audit.facts import AnswerFacts
from counterfoil_sdk.audit.recorder import Labels, Recorder, SaveResult
from counterfoil_sdk.audit.values import Snapshot, prompt_text, rewritten, snapshot
from counterfoil_sdk.delivery.desktop import MAX_RULES, signal
from counterfoil_sdk.delivery.workspace import WorkspaceSetting
from counterfoil_sdk.errors import AnswerBlocked, Blocked, PromptBlocked, Warnings
from counterfoil_sdk.rules import DEGRADED, RULESET_VERSION, UNREADABLE, Findings, Scanner, StreamScan, ruleset_hash
from counterfoil_sdk.rules.findings import NOTHING
from counterfoil_sdk.settings import Mode, Settings, mode_in_force

T = TypeVar("T")


@dataclass(frozen=True)
class Auditor:
    """The parts of a client that its calls share."""

    settings: Settings
    scanner: Scanner
    recorder: Recorder
    workspace: WorkspaceSetting | None
    warn: Warnings

    def attempt(self, step: Callable[[], T], otherwise: T) -> T:
        """Runs a step that calls the application's objects or models. Their error could quote the text."""
        try:
            return step()
        except Exception as error:  # noqa: BLE001
            self.warn(f"a prompt or an answer could not be read in full: {type(error).__name__}")
            return otherwise

    def check(self, prompt: Snapshot, tag: str) -> Findings:
        """What cannot be checked counts as a finding."""
        found = self.attempt(lambda: self.scanner.prompt(prompt_text(prompt.value), tag), UNREADABLE)
        return found | UNREADABLE if prompt.unreadable else found

    def signals(self, prompt: Snapshot, answer: str) -> set[str]:
        return self.attempt(lambda: set(self.scanner.pii_signals(f"{prompt_text(prompt.value)}\n\n{answer}")), set())


class Outcome(NamedTuple):
    saved: SaveResult
    blocked: Blocked | None = None


class Call:
    def __init__(
        self, auditor: Auditor, labels: Labels, finder: PromptFinder, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.auditor, self._labels, self._tag = auditor, labels, labels.tag
        self.args, self.kwargs = list(args), kwargs
        self._place = finder.find(self.args, kwargs)
        if self._place is None and (args or kwargs):
            auditor.warn("no argument of a call looks like a prompt, so none is checked or hashed: set prompt_arg")
        # Taken now, because the function may append to the list of messages.
        self._prompt = snapshot(self._place[0][self._place[1]] if self._place else "")
        self._metadata = argument_metadata(kwargs)
        self._facts = AnswerFacts()
        self._decision: str | None = None
        self._found = self._prompt_findings = NOTHING
        self._chunks: list[Any] = []
        self._scans: dict[str, StreamScan] = {}
        self._only_bytes = True
        self._coverage = NOTHING

    def admit(self, local: Mode | None) -> Outcome | None:
        """Checks the prompt, and may redact it in the arguments. An ending means that the function must not run."""
        workspace = self.auditor.workspace.mode() if self.auditor.workspace else None
        mode = mode_in_force(local, workspace)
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
        self.auditor.attempt(lambda: self._facts.read(answer), None)
        taken = snapshot(answer)
        text = answer_text(taken.value)
        found = self._scan(text, _coverage(taken))
        if self.auditor.settings.response_scan == "block" and (found or taken.unreadable):
            self._decision = "blocked_response"
            return self._end("response_blocked", taken, text, AnswerBlocked)
        return self._end("interaction", taken, text)

    def raised(self, error: BaseException) -> Outcome:
        message = self.auditor.attempt(lambda: str(error), "")
        return self._end("exception", Snapshot(message), message)

    def passes(self, chunk: object) -> bool:
        """Takes in a stream's chunk. False means that it must be withheld, and the stream ended with `cut`."""
        self.auditor.attempt(lambda: self._facts.read(chunk), None)
        taken = snapshot(chunk)
        if self.auditor.settings.response_scan == "block":
            found = UNREADABLE if taken.unreadable else self.auditor.attempt(lambda: self._feed(taken), UNREADABLE)
            if found:
                self._found |= found
                return False
        if taken.unreadable or taken.partial:
            self._coverage = DEGRADED
        self._only_bytes &= isinstance(chunk, bytes)
        self._chunks.append(taken.value)
        return True

    def cut(self) -> Outcome:
        self._decision = "response_truncated" if self._chunks else "blocked_response"
        return self._end("stream" if self._chunks else "response_blocked", *self._streamed(), AnswerBlocked)

    def stream_ended(self, failed: bool) -> Outcome:
        """However it ended, the record commits to what the application was given."""
        taken, text = self._streamed()
        self._scan(text, self._coverage)
        return self._end("exception" if failed else "stream", taken, text)

    def _redact(self) -> bool:
        """Whether the prompt is clean afterwards."""
        if self._place is None or self._prompt.unreadable:
            return False
        container, place = self._place
        container[place] = rewritten(container[place], lambda text: self.auditor.scanner.redact(text, self._tag))
        return not self.auditor.check(snapshot(container[place]), self._tag)

    def _feed(self, chunk: Snapshot) -> Findings:
        found = NOTHING
        for place, text in placed_texts(chunk.value):
            if place not in self._scans:
                self._scans[place] = self.auditor.scanner.stream(self._tag)
            found |= self._scans[place].feed(text)
        return found

    def _streamed(self) -> tuple[Snapshot, str]:
        if not all(isinstance(chunk, str) for chunk in self._chunks):
            return Snapshot(self._chunks), stream_text(self._chunks)
        text = "".join(self._chunks)
        if self._only_bytes:  # a character may lie across two chunks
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
        metadata = self._metadata | self._facts.metadata() | _verdict(self._decision, found)
        signals = sorted(auditor.signals(self._prompt, text).union(self._prompt_findings.signals))
        saved = auditor.recorder.save(self._labels, event_type, self._prompt.written, answer.written, signals, metadata)
        if stop is None:
            return Outcome(saved)
        details = {"reason": found.reason, "rules": found.rules[:MAX_RULES], "decision": self._decision}
        signal(auditor.settings, "policy_breach", self._tag, **details)
        return Outcome(saved, stop(self._tag, found.reason, found.rules))


def _coverage(answer: Snapshot) -> Findings:
    return UNREADABLE if answer.unreadable else DEGRADED if answer.partial else NOTHING


def _verdict(decision: str | None, found: Findings) -> dict[str, Any]:
    verdict: dict[str, Any] = {"decision": decision, "policy_rules": []} if decision else {}
    if found:
        verdict |= {
            "policy_rules": list(found.rules),
            "ruleset_version": RULESET_VERSION,
            "ruleset_hash": ruleset_hash(),
        }
        if decision not in (None, "allowed"):
            verdict["blocked_reason"] = found.reason
    return verdict
