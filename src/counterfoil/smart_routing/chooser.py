"""Puts a model of the pool in the place of a virtual one."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from counterfoil.gateway.call import Call
from counterfoil.records.privacy import LivePrivacyFilter
from counterfoil.smart_routing.conversations import Conversation, SessionAffinity, conversation_of
from counterfoil.smart_routing.decision import Decision, explained, in_detail
from counterfoil.smart_routing.heuristic import TIERS, Assessment, Tier, assess
from counterfoil.smart_routing.judge import Judge
from counterfoil.smart_routing.opening import PromptFeatures, read_opening
from counterfoil.smart_routing.pool import CandidatePool
from counterfoil.smart_routing.question import gate_passed
from counterfoil.smart_routing.ranking import Candidate, ranked
from counterfoil.wire.jsontext import JsonObject


@dataclass(slots=True)
class _RoutingInput:
    call: Call
    mode: str
    quality_weight: float
    opening: PromptFeatures
    conversation: Conversation
    candidates: Sequence[Candidate]
    left: int | None  # of its tightest budget
    judged: JsonObject | None = None


class SmartRouter:
    def __init__(
        self, pool: CandidatePool, judge: Judge, conversations: SessionAffinity, gate: LivePrivacyFilter
    ) -> None:
        self._pool = pool
        self._judge = judge
        self._conversations = conversations
        self._gate = gate
        self._under_way: dict[Call, Decision] = {}

    async def choose(self, call: Call, keepers: Collection[str]) -> None:
        request, mode = call.asked, call.model
        assert request is not None
        assert mode is not None
        left = await self._pool.admission.left(call) if call.endpoint.billed else None
        candidates = self._pool.candidates(call, keepers, is_capped=left is not None)
        opening, weight = (
            read_opening(call.endpoint.protocol.readable_request(request)),
            getattr(self._pool.router.smart_routing.quality_weights, mode),
        )
        case = _RoutingInput(call, mode, weight, opening, conversation_of(call, opening), candidates, left)
        decision, why = await self._decide(case)
        if call.endpoint.is_conversation:  # counting tokens settles nothing
            self._conversations.keep(case.conversation.kept_as, decision)
            self._under_way[call] = decision
        routing = call.metadata["routing"] = explained(decision, mode, candidates, why, case.judged)
        if self._gate.current.settings.verbose_routing_logs:
            routing |= in_detail(decision, ranked(candidates, decision.tier, weight), weight)
        call.asked = request.with_model(decision.model)
        call.note_edit("model_renamed")

    def learn(self, call: Call) -> None:
        """From a call that has ended: its response may be the next one's `previous_response_id`."""
        if decision := self._under_way.pop(call, None):
            self._conversations.keep_for_response(call, decision)

    async def _decide(self, case: _RoutingInput) -> tuple[Decision, str]:
        earlier = self._conversations.recent(case.conversation)
        if earlier is None and not case.conversation.is_first_turn:
            earlier = await self._conversations.from_the_log(case.call, case.mode, case.opening)
        if earlier is not None:
            return self._continued(case, earlier)
        assessment = assess(case.opening)
        decision = self._best(case, assessment, assessment.tier)
        tier = await self._judges_tier(case, decision)
        if rival := self._conversations.recent(case.conversation):  # a call of its session was quicker
            return self._continued(case, rival)
        if tier is None:
            return decision, _why(case, decision)
        decision = self._best(case, assessment, tier)
        return decision, f"The judge says {tier}. {_why(case, decision)}"

    def _continued(self, case: _RoutingInput, earlier: Decision) -> tuple[Decision, str]:
        own = next((each for each in case.candidates if each.model == earlier.model), None)
        # A first turn has no cache to lose. It may be the client's retry of a call that failed.
        if own is not None and not (own.is_resting and case.conversation.is_first_turn):
            return earlier, "The conversation stays on its model."
        decision = self._best(case, earlier.assessment, earlier.tier)
        return decision, f"Its model, {earlier.model}, cannot serve this call. {_why(case, decision)}"

    def _best(self, case: _RoutingInput, assessment: Assessment, tier: Tier) -> Decision:
        ranking = ranked(case.candidates, tier, case.quality_weight)
        return Decision(assessment, tier, self._pool.first_to_carry(case.call, ranking))

    async def _judges_tier(self, case: _RoutingInput, decision: Decision) -> Tier | None:
        call, settings = case.call, self._pool.router.smart_routing.judge
        if not (call.endpoint.is_conversation and case.conversation.is_first_turn):
            return None
        gate = gate_passed(settings, case.mode, decision.assessment, random.random)
        if gate is None or self._pool.would_be_refused(call, decision.model, case.left):
            return None
        judged = case.judged = await self._judge.ask(call, settings, case.opening, gate)
        return next((tier for tier in TIERS if tier == judged["verdict"] and not settings.shadow), None)


def _why(case: _RoutingInput, decision: Decision) -> str:
    quality = next(each.quality_tier for each in case.candidates if each.model == decision.model)
    resting = [each.model for each in case.candidates if each.is_resting and each.model != decision.model]
    why = f"At a quality weight of {case.quality_weight:g}, the choice is the {quality} model {decision.model}."
    return f"{why} Resting: {', '.join(resting)}." if resting else why
