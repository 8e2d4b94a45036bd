"""Keeps a key to the models on its list, by whatever name or field a request reaches for another."""

from collections.abc import Sequence

from counterfoil.errors import Rejection
from counterfoil.gateway.routing import Router, matches
from counterfoil.wire.request import ModelRequest


class ModelRule:
    def __init__(self, router: Router) -> None:
        self._router = router

    def allows(self, allowed: Sequence[str], model: str) -> bool:
        """A virtual model is open to a key that may use any model of the pool."""
        names = self._router.pool if self._router.is_virtual(model) else (model,)
        return any(self._allows_as_named(allowed, name) for name in names)

    def _allows_as_named(self, allowed: Sequence[str], model: str) -> bool:
        """An alias that the list names is meant. One that only fits a glob must lead to allowed models too."""
        if model in allowed:
            return True
        route = self._router.route_for(model)
        behind = [target.model for target in route.targets if target.model] if route else []
        return all(_is_listed(allowed, name) for name in (model, *behind))

    def check(self, allowed: Sequence[str], request: ModelRequest) -> None:
        request.check_one_reading()
        if request.model is None:
            raise _refusal("This key is kept to certain models, so the request must name its `model`.", "model")
        if not self._allows_as_named(allowed, request.model):
            raise _not_allowed(request.model, "model")
        # These go to the provider as they are, so no alias applies.
        for param, names in (("models", request.stand_in_models()), ("tools", request.tool_models())):
            for name in names:
                if not _is_listed(allowed, name):
                    raise _not_allowed(name, param)


def _is_listed(allowed: Sequence[str], model: str) -> bool:
    return any(matches(pattern, model) for pattern in allowed)


def _not_allowed(model: str, param: str) -> Rejection:
    name = model if model.isprintable() else ascii(model)
    return _refusal(f"This key may not use `{name}`. GET /v1/models lists the models that it may.", param)


def _refusal(message: str, param: str) -> Rejection:
    return Rejection(403, "model_not_allowed", message, param=param)
