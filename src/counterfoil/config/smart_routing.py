"""The `[smart_routing]` settings and their checks."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from counterfoil.config.toml import OptionalRate, Rate, SettingError, Switch
from counterfoil.config.types import ModelRoute, QualityTier

Mode = Literal["fast", "auto", "best"]
MODES: tuple[Mode, ...] = get_args(Mode)
QUALITY_TIERS: tuple[QualityTier, ...] = get_args(QualityTier)

TierSetting = Annotated[QualityTier | None, Meta(description='"economy", "balanced" or "premium"')]
_Table = Meta(description="a table")
_RANGE = "two numbers from 0 to 1, the lower first, such as [0.25, 0.75]"


class QualityWeights(Struct, frozen=True):
    """How much a model's quality counts against its price in each mode, from 0 to 1."""

    fast: Rate = 0.35
    auto: Rate = 0.65
    best: Rate = 1.0


class JudgeSettings(Struct, frozen=True):
    """When and how a judge model is asked to rate a prompt."""

    enabled: Switch = False
    model: Annotated[
        Annotated[str, Meta(max_length=256, pattern=r"\A[^\x00-\x1f\ud800-\udfff]*\Z")] | None,
        Meta(description="the name of a chat model, in quotes"),
    ] = None
    modes: Annotated[tuple[Mode, ...], Meta(description='a list out of "fast", "auto" and "best"')] = ("auto", "best")
    deadline_s: Annotated[float, Meta(gt=0, le=2, description="a number of seconds, above 0 and up to 2")] = 0.5
    confidence_below: OptionalRate = None
    complexity_between: Annotated[tuple[Rate, Rate] | None, Meta(description=_RANGE)] = None
    shadow: Switch = True
    shadow_sample_rate: Rate = 0.05
    context_turns: Annotated[int, Meta(ge=1, le=32, description="a whole number from 1 to 32")] = 3
    context_chars: Annotated[int, Meta(ge=100, le=100_000, description="a whole number from 100 to 100000")] = 4000


class SmartRouting(Struct, frozen=True):
    """The settings for choosing a model when a request asks for `fast`, `auto` or `best`."""

    enabled: Switch = False
    quality_weights: Annotated[QualityWeights, _Table] = QualityWeights()
    judge: Annotated[JudgeSettings, _Table] = JudgeSettings()

    def check(self, *within: str) -> None:
        """Raise `SettingError` if settings contradict each other. `within` is the path of their table."""
        judge, path = self.judge, (*within, "judge")
        if judge.enabled and not judge.model:
            raise SettingError((*path, "model"), "is missing. An enabled judge needs the name of a chat model")
        if judge.model in MODES:
            raise SettingError((*path, "model"), "must be a real model, and not fast, auto or best")
        if judge.complexity_between and judge.complexity_between[0] > judge.complexity_between[1]:
            raise SettingError((*path, "complexity_between"), f"must be {_RANGE}")


def check_smart_routing(settings: SmartRouting, routes: Sequence[ModelRoute]) -> None:
    """Raise `SettingError` if the settings contradict each other or the file's models."""
    settings.check("smart_routing")
    pool = [route for route in routes if route.auto_eligible]
    for route in pool:
        path = ("models", route.pattern)
        if route.is_glob or route.pattern in MODES:
            problem = "needs a table that names one real model: no glob, and not fast, auto or best"
            raise SettingError((*path, "auto_eligible"), problem)
        if route.quality_tier is None:
            problem = 'is missing. With auto_eligible it must be "economy", "balanced" or "premium"'
            raise SettingError((*path, "quality_tier"), problem)
    if settings.enabled and not pool:
        problem = "there is no model to choose. Give a [models.NAME] a quality_tier and auto_eligible = true"
        raise SettingError(("smart_routing", "enabled"), problem)
    judge = settings.judge.model
    if judge and not any(judge == route.pattern or fnmatchcase(judge, route.pattern) for route in routes):
        raise SettingError(("smart_routing", "judge", "model"), "must be one of the models under [models]")
