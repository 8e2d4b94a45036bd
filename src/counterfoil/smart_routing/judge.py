"""Asks a model how hard a request is. That is a call of its own, held, billed and recorded like any other."""

import asyncio
from dataclasses import dataclass
from functools import partial

from counterfoil.config.smart_routing import JudgeSettings
from counterfoil.core.errors import HttpError
from counterfoil.gateway.admission import Admission
from counterfoil.gateway.breakers import Breakers
from counterfoil.gateway.call import Call
from counterfoil.gateway.endpoints import JUDGE
from counterfoil.gateway.errands import child_of, fetch
from counterfoil.gateway.failures import failure_of
from counterfoil.gateway.legs import leg_to
from counterfoil.gateway.outbound import address
from counterfoil.gateway.quoter import CostEstimator
from counterfoil.gateway.recorder import INTERRUPTED, Recorder, internal_error
from counterfoil.profiles.models import ModelProfile, model_profile
from counterfoil.routing.router import Router
from counterfoil.smart_routing.opening import PromptFeatures
from counterfoil.smart_routing.question import MAX_ANSWER_TOKENS, question, verdict_in
from counterfoil.upstream.base import Upstream
from counterfoil.wire.jsontext import JsonObject


@dataclass(frozen=True)
class Judge:
    router: Router
    admission: Admission
    upstream: Upstream
    estimator: CostEstimator
    recorder: Recorder
    breakers: Breakers

    async def ask(self, parent: Call, settings: JudgeSettings, opening: PromptFeatures, gate: str) -> JsonObject:
        """Whatever goes wrong, it gives an account, and its row is written by then."""
        call = child_of(parent, "judge", JUDGE, "POST", "/v1/chat/completions")
        call.asked = question(settings, opening, ModelProfile())
        call.metadata = {"gate": gate, "shadow": settings.shadow, "verdict": None, "error": None}
        error = None
        try:
            async with asyncio.timeout(settings.deadline_s):
                call.metadata["verdict"] = await self._verdict(call, settings, opening)
        except HttpError as known:
            error = known
        except TimeoutError:
            error = HttpError(504, "judge_timeout", f"The judge did not answer within {settings.deadline_s:g} s.")
            call.meter.output_deltas = MAX_ANSWER_TOKENS  # its provider may write them all, and bill them
        except asyncio.CancelledError:
            self._end(call, INTERRUPTED)
            raise
        except Exception as bug:  # noqa: BLE001 - the caller's own call goes on
            error = internal_error(call.info, bug)
        self._end(call, error)
        return {"request_id": call.info.request_id, "model": settings.model, **call.metadata}

    async def _verdict(self, call: Call, settings: JudgeSettings, opening: PromptFeatures) -> str | None:
        """The breakers are not told how it goes: a short deadline must not rest a provider for everyone."""
        targets = self.router.targets(settings.model, JUDGE.protocol.name, True)
        target = min(targets, key=lambda each: self.breakers.is_resting(each.provider))
        call.target, call.targets = target, (target,)
        call.asked = question(settings, opening, model_profile(call.known_model))
        leg_to(call, target).take(call)
        call.hold = await self.admission.hold(call, partial(self.estimator.quote, call))
        address(call)
        self.recorder.begin(call)
        await fetch(call, self.upstream, 2 * settings.deadline_s)  # the deadline comes first
        if failure_of(call, None):
            return None
        if (verdict := verdict_in(call.reply_body)) is None:
            raise HttpError(502, "judge_unreadable", "The judge's answer was not one of the verdicts.")
        return verdict

    def _end(self, call: Call, error: HttpError | None) -> None:
        trouble = error or failure_of(call, None)
        call.metadata["error"] = trouble and trouble.message
        self.recorder.end(call, error)
