"""Who may use each route. A route that is not listed here cannot be served."""

from enum import Enum
from types import MappingProxyType

from counterfoil.config.tuning import LIVE_SECTIONS
from counterfoil.records.record import Caller
from counterfoil.services.jobs.views import PREFIXES
from counterfoil.services.scope import sees_everything


class Rule(Enum):
    """Each value completes the sentence "This needs ..."."""

    ANYONE = "nothing"
    OWN = "a key or a login"  # services/scope.py then narrows the answer to what is the caller's own
    WRITER = "a key that is not an auditor's"
    DOER = "a key or a login that is not an auditor's"
    LOGIN = "a login with a password"
    KEY_OWNER = "an admin, or a member's login"  # never a plain key: an agent must not lift its own limits
    OVERSEER = "an admin or an auditor"
    ADMIN = "an admin"

    def admits(self, caller: Caller) -> bool:
        if caller.auth_method == "lease":
            return False  # a trial's key is for models and MCP servers alone
        match self:
            case Rule.ANYONE | Rule.OWN:
                return True
            case Rule.WRITER:
                return bool(caller.key_id) and caller.role != "auditor"
            case Rule.DOER:
                return caller.role != "auditor"
            case Rule.LOGIN:
                return caller.auth_method == "password"
            case Rule.KEY_OWNER:
                return caller.is_admin or (caller.role == "member" and caller.auth_method == "password")
            case Rule.OVERSEER:
                return sees_everything(caller)
            case Rule.ADMIN:
                return caller.is_admin


_OF_JOBS = (
    ("GET JOBS", Rule.OWN),
    ("GET JOBS/{job_id}", Rule.OWN),
    ("GET JOBS/{job_id}/events", Rule.OWN),
    ("GET JOBS/{job_id}/artifacts", Rule.OWN),
    ("GET JOBS/{job_id}/artifacts.tar.gz", Rule.OWN),
    ("GET JOBS/{job_id}/artifacts/{path}", Rule.OWN),
    ("POST JOBS/{job_id}/cancel", Rule.DOER),
    ("POST JOBS/{job_id}/rerun", Rule.WRITER),
)

RULES = MappingProxyType(
    {
        "GET /api/health": Rule.ANYONE,
        "GET /api/health/ready": Rule.ANYONE,
        "GET /api/health/live": Rule.ANYONE,
        "GET /openapi.json": Rule.ANYONE,
        "GET /openapi.yaml": Rule.ANYONE,
        "GET /metrics": Rule.OVERSEER,
        "POST /api/auth/login": Rule.ANYONE,
        "POST /api/auth/logout": Rule.LOGIN,
        "POST /api/auth/password": Rule.LOGIN,
        "GET /api/auth/me": Rule.OWN,
        "GET /api/logs": Rule.OWN,
        "GET /api/logs/stats": Rule.OWN,
        "GET /api/logs/{request_id}": Rule.OWN,
        "GET /api/logs/usage-stats": Rule.OWN,
        "GET /api/logs/usage-stats/hourly": Rule.OWN,
        "GET /api/logs/export": Rule.OWN,
        "DELETE /api/logs/cleanup": Rule.ADMIN,
        "POST /api/logs/sweep": Rule.ADMIN,
        "POST /api/logs/erase": Rule.ADMIN,
        "GET /api/logs/{request_id}/receipt": Rule.OWN,
        "GET /api/logs/audit/verify-integrity": Rule.OVERSEER,
        "GET /api/ledger/key": Rule.OWN,
        "GET /api/ledger/checkpoint": Rule.OWN,
        "GET /api/ledger/consistency": Rule.OWN,
        "GET /api/ledger/bundle": Rule.OVERSEER,
        "GET /api/config/status": Rule.OVERSEER,
        "POST /api/config/reload": Rule.ADMIN,
        "GET /api/config/providers": Rule.OVERSEER,
        "POST /api/config/providers/{name}/reveal-key": Rule.ADMIN,
        **{
            f"{method} /api/config/server/{section.replace('_', '-')}": Rule.ADMIN
            for section in LIVE_SECTIONS
            for method in ("GET", "PUT")
        },
        "GET /api/mcp/servers": Rule.OWN,
        "GET /api/api-keys": Rule.OWN,
        "GET /api/api-keys/{name}/usage": Rule.OWN,
        "GET /api/api-keys/spend/summary": Rule.OWN,
        "GET /api/api-keys/{name}": Rule.OWN,
        "POST /api/api-keys": Rule.KEY_OWNER,
        "PATCH /api/api-keys/{name}": Rule.KEY_OWNER,
        "DELETE /api/api-keys/{name}": Rule.KEY_OWNER,
        "POST /api/api-keys/{name}/rotate": Rule.KEY_OWNER,
        "POST /api/api-keys/{name}/stop": Rule.KEY_OWNER,
        "POST /api/api-keys/{name}/budget/reset": Rule.ADMIN,
        "GET /api/members": Rule.OWN,
        "GET /api/members/spend/summary": Rule.OWN,
        "GET /api/members/{name}": Rule.OWN,
        "POST /api/members": Rule.ADMIN,
        "PATCH /api/members/{name}": Rule.ADMIN,
        "POST /api/members/{name}/budget/reset": Rule.ADMIN,
        "GET /api/members/{name}/tracing": Rule.OWN,
        "PUT /api/members/{name}/tracing": Rule.KEY_OWNER,
        "DELETE /api/members/{name}/tracing": Rule.KEY_OWNER,
        "GET /api/workspaces": Rule.OVERSEER,
        "GET /api/workspaces/spend/summary": Rule.OVERSEER,
        "GET /api/workspaces/{name}": Rule.OVERSEER,
        "POST /api/workspaces": Rule.ADMIN,
        "PATCH /api/workspaces/{name}": Rule.ADMIN,
        "POST /api/workspaces/{name}/budget/reset": Rule.ADMIN,
        "GET /api/runs/stopped": Rule.OVERSEER,
        "POST /api/runs/{run_id}/stop": Rule.ADMIN,
        "DELETE /api/runs/{run_id}/stop": Rule.ADMIN,
        "POST /sandbox/agent/v1/runs": Rule.WRITER,
        "POST /sandbox/harbor/v2/jobs/execute-tasks": Rule.WRITER,
        "POST /sandbox/harbor/v2/archives": Rule.WRITER,
        "GET /sandbox/v1/jobs": Rule.OWN,
        **{route.replace("JOBS", prefix): rule for prefix in PREFIXES.values() for route, rule in _OF_JOBS},
        "POST /v1/logs/batch": Rule.WRITER,
        "GET /v1/logs": Rule.OWN,
        "GET /v1/logs/export": Rule.OWN,
        "GET /v1/logs/{seq}": Rule.OWN,
        "GET /v1/stats": Rule.OWN,
        "GET /v1/verify": Rule.OWN,
        "GET /v1/health": Rule.OWN,
        "GET /v1/policies": Rule.OWN,
        "PUT /v1/policies": Rule.ADMIN,
        "GET /v1/systems": Rule.OWN,
        "GET /v1/systems/{system_id}": Rule.OWN,
        "POST /v1/systems": Rule.ADMIN,
        "PATCH /v1/systems/{system_id}": Rule.ADMIN,
        "DELETE /v1/systems/{system_id}": Rule.ADMIN,
    }
)
