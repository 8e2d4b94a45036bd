"""/metrics."""

from fastapi import APIRouter, Response

from counterfoil.api.context import TheBackend
from counterfoil.api.permissions import GuardedRoute

router = APIRouter(tags=["health"], route_class=GuardedRoute)


@router.get("/metrics", response_class=Response)
def read_metrics(backend: TheBackend) -> Response:
    """In Prometheus's text format. The counts are those of this process, since it started."""
    return Response(backend.metrics.text(), media_type="text/plain; version=0.0.4; charset=utf-8")
