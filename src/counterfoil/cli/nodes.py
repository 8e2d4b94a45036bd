"""`counterfoil nodes`."""

from typing import Annotated

import typer

from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir, has_subcommand
from counterfoil.cli.sources import operator_context
from counterfoil.cli.terminal import Table, counted, dollars, print_json, say

_NO_ALLOCATION = ("-", "-", "-")


def commands() -> typer.Typer:
    nodes = typer.Typer(callback=show, invoke_without_command=True)
    nodes.command()(release)
    return nodes


def show(
    context: typer.Context, as_json: AsJson = False, data_dir: DataDir = None, database_url: DatabaseUrl = None
) -> None:
    """List the servers on a PostgreSQL database, with their budget allocations."""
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
        state = "alive" if node["is_alive"] else f"silent since {node['seen_at']}"
        allocations = [(each["cap"], each["day"], dollars(each["amount_usd"])) for each in node["claims"]]
        rows += [(node["id"], node["host"], node["pid"], state, *each) for each in allocations or [_NO_ALLOCATION]]
    return Table("NODE", "HOST", "PID", "STATE", "CAP", "DAY", "ALLOCATED", numeric=["PID", "ALLOCATED"]).print(rows)


def release(
    node: Annotated[str, typer.Argument(metavar="ID")], data_dir: DataDir = None, database_url: DatabaseUrl = None
) -> None:
    """Free the budget allocations of a node whose disk is lost. Calls that it had not written are never counted."""
    from counterfoil.admin.nodes import release_node

    allocations = release_node(operator_context(data_dir, database_url), node)
    say(f"Released {counted(len(allocations), 'allocation')}.")
