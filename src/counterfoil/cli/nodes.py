"""`counterfoil nodes`."""

from typing import Annotated

import typer

from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir, has_subcommand
from counterfoil.cli.sources import operator_context
from counterfoil.cli.terminal import Table, counted, dollars, print_json, say

_NO_CLAIM = ("-", "-", "-")


def commands() -> typer.Typer:
    nodes = typer.Typer(callback=show, invoke_without_command=True)
    nodes.command()(release)
    return nodes


def show(
    context: typer.Context, as_json: AsJson = False, data_dir: DataDir = None, database_url: DatabaseUrl = None
) -> None:
    """The servers on a PostgreSQL database, and what each has claimed of the caps."""
    if has_subcommand(context):
        return None
    from counterfoil.admin.nodes import list_nodes

    nodes = list_nodes(operator_context(data_dir, database_url))
    if as_json:
        return print_json(nodes)
    if not nodes:
        return say("No node is running. Only servers on PostgreSQL are listed.")
    rows = []
    for node in nodes:
        about = (
            node["id"],
            node["host"],
            node["pid"],
            "alive" if node["is_alive"] else f"silent since {node['seen_at']}",
        )
        claims = [(claim["cap"], claim["day"], dollars(claim["amount_usd"])) for claim in node["claims"]]
        rows += [(*about, *claim) for claim in claims or [_NO_CLAIM]]
    return Table("NODE", "HOST", "PID", "STATE", "CAP", "DAY", "CLAIMED", numeric=["PID", "CLAIMED"]).print(rows)


def release(
    node: Annotated[str, typer.Argument(metavar="ID")], data_dir: DataDir = None, database_url: DatabaseUrl = None
) -> None:
    """Free the claims of a node whose disk is lost. The calls that it had not written are never counted."""
    from counterfoil.admin.nodes import release_node

    claims = release_node(operator_context(data_dir, database_url), node)
    say(f"Released {counted(len(claims), 'claim')}.")
