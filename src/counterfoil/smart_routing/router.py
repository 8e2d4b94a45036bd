"""The hook that replaces a virtual model with a model of the pool."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from counterfoil.core.errors import HttpError
from counterfoil.gateway.exchange import Exchange
from counterfoil.gateway.hooks import CallHook
from counterfoil.gateway.services import Services
from counterfoil.gateway.types import Call, Plan
from counterfoil.smart_routing.affinity import Conversation, SessionAffinity, conversation_of
from counterfoil.smart_routing.candidates import Candidate, CandidatePool, ranked
from counterfoil.smart_routing.decision import Decision, explained, in_detail
from counterfoil.smart_routing.features import TIERS, Assessment, PromptFeatures, Tier, assess, read_opening
from counterfoil.smart_routing.judge import Judge, gate_passed
from counterfoil.wire.jsontext import JsonObject


@dataclass(slots=True)
class _RoutingInput:
    call: Call
    plan: Plan
    mode: str
    quality_weight: float
    opening: PromptFeatures
    conversation: Conversation
    candidates: Sequence[Candidate]
    left: int | None  # of its tightest budget
    judged: JsonObject | None = None


class SmartRouter(CallHook):
    """Chooses a model for each call that names `fast`, `auto` or `best`, and explains the choice in its record."""

    def __init__(self, services: Services, affinity: SessionAffinity) -> None:
        self._services = services
        self._router = services.router
        self._pool = CandidatePool(services)
        self._judge = Judge(services)
        self._affinity = affinity
        self._open: dict[str, Decision] = {}  # by request id

    async def plan(self, call: Call, plan: Plan) -> Plan:
        request, admission = plan.request, self._services.admission
        if not (request and (mode := request.model) and self._router.is_virtual(mode)):
            return plan
        if not call.endpoint.protocol.has_conversations:
            return plan
        left = None
        if call.endpoint.billed:
            await admission.load_budgets(call)
            left = admission.remaining_budget(call)
        candidates = self._pool.candidates(call, plan.owning_providers, is_capped=left is not None)
        opening = read_opening(call.endpoint.protocol.readable_request(request))
        weight = getattr(self._router.smart_routing.quality_weights, mode)
        case = _RoutingInput(call, plan, mode, weight, opening, conversation_of(call, opening), candidates, left)
        decision, why = await self._decide(case)
        if call.endpoint.is_conversation:  # counting tokens decides nothing for the conversation
            self._affinity.keep(case.conversation.kept_as, decision)
            self._open[call.info.request_id] = decision
        routing = explained(decision, mode, candidates, why, case.judged)
        if self._services.recorder.privacy.current.settings.verbose_routing_logs:
            routing |= in_detail(decision, ranked(candidates, decision.tier, weight), weight)
        edits, metadata = (*plan.edits, "model_renamed"), {**plan.metadata, "routing": routing}
        return replace(plan, request=request.with_model(decision.model), edits=edits, metadata=metadata)

    def before_record(self, call: Call, exchange: Exchange | None, error: HttpError | None) -> None:
        """Remember the model of a stored response, which may be the next call's `previous_response_id`."""
        if (decision := self._open.pop(call.info.request_id, None)) and exchange:
            response_id = exchange.response.meter.response_id
            if response_id in exchange.record.fields.get("stored_ids", ()):
                self._affinity.keep_for_response(call, response_id, decision)

    async def _decide(self, case: _RoutingInput) -> tuple[Decision, str]:
        earlier = self._affinity.recent(case.conversation)
        if earlier is None and not case.conversation.is_first_turn:
            earlier = await self._affinity.from_the_log(case.call, case.mode, case.opening)
        if earlier is not None:
            return self._continued(case, earlier)
        assessment = assess(case.opening)
        decision = self._best(case, assessment, assessment.tier)
        tier = await self._judges_tier(case, decision)
        if rival := self._affinity.recent(case.conversation):  # a call of its session was quicker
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
        return Decision(assessment, tier, self._pool.first_usable(case.call, case.plan, ranking))

    async def _judges_tier(self, case: _RoutingInput, decision: Decision) -> Tier | None:
        call, settings = case.call, self._router.smart_routing.judge
        if not (call.endpoint.is_conversation and case.conversation.is_first_turn):
            return None
        gate = gate_passed(settings, case.mode, decision.assessment, random.random)
        if gate is None or self._pool.would_be_refused(call, case.plan, decision.model, case.left):
            return None
        judged = case.judged = await self._judge.ask(call, settings, case.opening, gate)
        return next((tier for tier in TIERS if tier == judged["verdict"] and not settings.shadow), None)


def _why(case: _RoutingInput, decision: Decision) -> str:
    quality = next(each.quality_tier for each in case.candidates if each.model == decision.model)
    resting = [each.model for each in case.candidates if each.is_resting and each.model != decision.model]
    why = f"At a quality weight of {case.quality_weight:g}, the choice is the {quality} model {decision.model}."
    return f"{why} Resting: {', '.join(resting)}." if resting else why
