"""Log management, one's own tracing, and a workspace's policy."""

from fastapi import Response

from counterfoil.api.context import TheDesk
from counterfoil.api.rules import Rule
from counterfoil.console.editing import altered
from counterfoil.console.guard import pages_for
from counterfoil.console.page import ThePage
from counterfoil.console.settings_fields import BODIES, POLICY, POLICY_NOTES, RETENTION, TRACING
from counterfoil.console.wording import link
from counterfoil.services.member_tracing import TracingChange, TracingService
from counterfoil.services.retention import Cleanup, Erasure, RetentionService
from counterfoil.services.sdk.names import InWorkspace
from counterfoil.services.sdk.policies import PolicyService
from counterfoil.services.settings import SettingsService
from counterfoil.services.workspaces import WorkspaceService

readers, owners, admins = ROUTERS = pages_for(Rule.OWN), pages_for(Rule.KEY_OWNER), pages_for(Rule.ADMIN)


@readers.get("/settings")
def show_logging(page: ThePage, desk: TheDesk) -> Response:
    if not page.may("ADMIN"):
        return page.go("/settings/tracing" if page.may("KEY_OWNER") else "/settings/policy")
    return page.render("settings/logging.html", values=SettingsService(desk).read(), bodies=BODIES, retention=RETENTION)


@admins.post("/settings/logging")
def change_logging(page: ThePage, desk: TheDesk) -> Response:
    if changes := altered(page.form, BODIES, RETENTION):
        SettingsService(desk).update(changes)
    return page.go("/settings?saved=1")


@admins.post("/settings/sweep")
def sweep(page: ThePage, desk: TheDesk) -> Response:
    return page.show("settings/swept.html", swept=RetentionService(desk).sweep())


@admins.post("/settings/clean-up")
def clean_up(page: ThePage, desk: TheDesk) -> Response:
    cleanup = page.checked(Cleanup, {"older_than_days": page.form.get("older_than_days") or None})
    return page.show("settings/cleaned.html", done=RetentionService(desk).clean_up(cleanup))


@admins.post("/settings/erase")
def erase(page: ThePage, desk: TheDesk) -> Response:
    erasure = page.checked(Erasure, {page.form.get("kind", ""): page.form.get("which", "").strip()})
    return page.show("settings/erased.html", done=RetentionService(desk).erase(erasure))


@owners.get("/settings/tracing")
def show_tracing(page: ThePage, desk: TheDesk) -> Response:
    tracing = TracingService(desk).read(desk.caller.member_name or "")
    return page.render("settings/tracing.html", tracing=tracing, fields=TRACING)


@owners.post("/settings/tracing")
def change_tracing(page: ThePage, desk: TheDesk) -> Response:
    if changes := altered(page.form, TRACING):
        wanted, backend = page.checked(TracingChange, changes), page.backend
        name, allowed = desk.caller.member_name or "", backend.config.tracing.allow_hosts
        TracingService(desk).update(name, wanted, backend.secret, allowed)
    return page.go("/settings/tracing?saved=1")


@owners.post("/settings/tracing/forget")
def forget_tracing(page: ThePage, desk: TheDesk) -> Response:
    TracingService(desk).forget(desk.caller.member_name or "")
    return page.go("/settings/tracing?saved=1")


@readers.get("/settings/policy")
def show_policy(page: ThePage, desk: TheDesk) -> Response:
    where = page.checked(InWorkspace, page.query)
    return page.render(
        "settings/policy.html",
        policy=PolicyService(desk, where).read(),
        workspace=where.chosen(desk).name,
        workspaces=[(each["name"], each["name"]) for each in WorkspaceService(desk).listing()],
        rules=POLICY,
        notes=POLICY_NOTES,
    )


@admins.post("/settings/policy")
def change_policy(page: ThePage, desk: TheDesk) -> Response:
    where = page.checked(InWorkspace, page.query)
    if changes := altered(page.form, POLICY, POLICY_NOTES):
        PolicyService(desk, where).update(changes)
    return page.go(link("/settings/policy", workspace=where.workspace, saved=1))
