"""`counterfoil keys` and `counterfoil recover-admin`."""

import sys
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir, checked
from counterfoil.cli.owners import Budget, BudgetOwnerCommands, Mode, Period, ResetDay, fields_given, limit_option
from counterfoil.cli.sources import operator_context
from counterfoil.cli.terminal import print_json
from counterfoil.core.clock import iso, now_us
from counterfoil.core.errors import ConfigError
from counterfoil.wire.jsontext import JsonObject

if TYPE_CHECKING:
    from counterfoil.access.context import ServiceContext
    from counterfoil.admin.keys import KeyService


def _service(context: "ServiceContext") -> "KeyService":
    from counterfoil.admin.keys import KeyService

    return KeyService(context)


def _state(key: JsonObject) -> str:
    if not key["is_active"]:
        return "stopped"
    if key["expires_at"] is None:
        return "active"
    return "expired" if key["expires_at"] <= iso(now_us()) else f"until {key['expires_at']}"


_KEYS = BudgetOwnerCommands(
    _service,
    {
        "KEY": itemgetter("key_hint"),
        "MEMBER": itemgetter("member"),
        "ADMIN": lambda key: "yes" if key["is_admin"] else "no",
        "STATE": _state,
        "TAGS": lambda key: ",".join(key["tags"]) or None,
        "MODELS": lambda key: "all" if key["allowed_models"] is None else ",".join(key["allowed_models"]) or "none",
        "RPM": itemgetter("rate_limit_rpm"),
    },
)


def commands() -> typer.Typer:
    keys = _KEYS.group("Make, limit, stop and revoke API keys.")
    keys.command("create", help="Make a key and print it, this once.")(create_or_update)
    keys.command("update", help="Change a key. What is not given stays as it is.")(create_or_update)
    for command in (rotate, stop, resume, revoke):
        keys.command()(command)
    return keys


def create_or_update(
    context: typer.Context,
    name: str,
    member: Annotated[str | None, typer.Option(help="Whose key a new one is.", show_default="admin")] = None,
    is_admin: Annotated[bool | None, typer.Option("--admin/--no-admin", help="Let it see and change all.")] = None,
    tags: Annotated[str | None, typer.Option(metavar="A,B", help="Labels for its rows.")] = None,
    allowed_models: Annotated[str | None, limit_option("--models", "A,B", "Names or globs, `all` or `none`.")] = None,
    allowed_mcp_servers: Annotated[str | None, limit_option("--mcp-servers", "A,B", "Names, `all` or `none`.")] = None,
    expires_at: Annotated[str | None, limit_option("--expires", "TIME", "An ISO date or time, or `none`.")] = None,
    rate_limit_rpm: Annotated[str | None, limit_option("--rpm", "N", "Calls a minute, or `none`.")] = None,
    budget_usd: Budget = None,
    budget_period: Period = None,
    budget_reset_day: ResetDay = None,
    budget_mode: Mode = None,
    run_budget_usd: Annotated[str | None, limit_option("--run-budget", "USD", "A cap for each run, or `none`.")] = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    from counterfoil.admin.schemas import KeyChange, NewKey

    fields = fields_given(context)
    if tags is not None:
        fields["tags"] = _listed(tags)
    for field, names in (("allowed_models", allowed_models), ("allowed_mcp_servers", allowed_mcp_servers)):
        if names is not None:
            fields[field] = {"all": None, "none": []}.get(names, _listed(names))
    service = _service(operator_context(data_dir, database_url))
    if context.info_name == "create":
        return _print_secret(service.create(checked(context, NewKey, name=name, **fields)), as_json)
    if member is not None:
        raise ConfigError("--member: a key stays with the member for whom it was made")
    return _KEYS.show(service.update(name, checked(context, KeyChange, **fields)), as_json)


def rotate(name: str, as_json: AsJson = False, data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Give a key a new secret. Its limits, spend and rows stay."""
    _print_secret(_service(operator_context(data_dir, database_url)).rotate(name), as_json)


def stop(name: str, data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Cut a key's open calls, and refuse new ones."""
    _service(operator_context(data_dir, database_url)).stop(name)


def resume(name: str, data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Let a stopped key call again."""
    from counterfoil.admin.schemas import KeyChange

    _service(operator_context(data_dir, database_url)).update(name, KeyChange(is_active=True))


def revoke(name: str, data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """End a key for good. Its rows stay."""
    _service(operator_context(data_dir, database_url)).revoke(name)


def recover_admin(as_json: AsJson = False, data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Regain admin access: restore the member `admin`, and print a new admin key."""
    _print_secret(_service(operator_context(data_dir, database_url)).recover_admin(), as_json)


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _print_secret(made: JsonObject, as_json: bool) -> None:
    if as_json:
        return print_json(made)
    print("Keep this key now. Only its hash is stored.", file=sys.stderr)
    return print(made["key"])
