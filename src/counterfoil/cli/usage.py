"""`counterfoil usage`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.cli import options
from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir
from counterfoil.cli.sources import open_run, operator_context
from counterfoil.cli.terminal import Table, about_dollars, counted, dollars, duration, print_json
from counterfoil.wire.jsontext import JsonObject

_FIGURES = ("CALLS", "COST", "UNPRICED", "IN", "CACHED", "OUT", "OK", "P50", "P95", "P99")
_BY_HELP = "hour, day, month, model, provider, workspace, member, key, tag, run, session or agent. Several: month,key"


def usage(
    context: typer.Context,
    group_by: Annotated[
        list[str], typer.Option("--by", help=_BY_HELP, default_factory=lambda: ["model"], show_default="model")
    ],
    source: Annotated[
        Path | None, typer.Argument(help="A recording or a sidecar's directory.", show_default="the server's log")
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", metavar="N", help="How many groups to list.")] = 1000,
    as_json: AsJson = False,
    start_date: options.Since = None,
    end_date: options.Until = None,
    log_type: options.LogType = None,
    model: options.Model = None,
    provider: options.Provider = None,
    workspace: options.Workspace = None,
    user: options.User = None,
    api_key: options.Key = None,
    tag: options.Tag = None,
    run: options.Run = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Show usage and cost, grouped by model, key, day or another dimension."""
    from counterfoil.billing.usage import UsageQuery, UsageService, usage_report
    from counterfoil.logs.files import FileLog

    query = options.parse_query(context, UsageQuery)
    if source:
        report = usage_report(FileLog(open_run(source)).usage_groups, query, {})
    else:
        report = UsageService(operator_context(data_dir, database_url)).stats(query)
    if as_json:
        return print_json(report)
    if not (days := report["daily_usage"]):
        return print("No calls found.", file=sys.stderr)
    print(f"{days[0]['date']} to {days[-1]['date']} (UTC)\n\n{_summary(report['summary'])}\n")
    groups = report.get("groups", [])
    table = Table(*(name.upper() for name in query.group_by), *_FIGURES, numeric=_FIGURES)
    table.print((*(group[name] for name in query.group_by), *_figures(group)) for group in groups)
    if more := report.get("total_groups", 0) - len(groups):
        print(f"And {more:,} more. --limit shows them.")
    return None


def _summary(total: JsonObject) -> str:
    sources = [f"{dollars(usd)} {source}" for source, usd in total["cost_by_source"].items() if usd]
    if unpriced := total["unpriced_requests"]:
        sources.append(f"{counted(unpriced, 'unpriced call')} not counted")
    facts = {
        "Cost": _cost(total["total_cost"]) + (f" ({', '.join(sources)})" if sources else ""),
        "Notional": total["notional_cost_usd"] and f"{_cost(total['notional_cost_usd'])}, which subscriptions paid for",
        "Calls": f"{total['total_requests']:,}, of which {total['success_rate']:g}% succeeded",
        "Tokens": f"{total['total_input_tokens']:,} in ({total['total_cache_read_tokens']:,} from the cache), "
        f"{total['total_output_tokens']:,} out",
        "Cache saved": total["cache_savings_usd"] and dollars(total["cache_savings_usd"]),
        "Latency": _percentiles(total, "response_time"),
        "First token": _percentiles(total, "ttft"),
    }
    return "\n".join(f"{name:<13}{fact}" for name, fact in facts.items() if fact)


def _percentiles(total: JsonObject, measure: str) -> str:
    found = {rank: duration(total[f"{rank}_{measure}_ms"]) for rank in ("p50", "p95", "p99")}
    return ", ".join(f"{rank} {took}" for rank, took in found.items() if took)


def _figures(group: JsonObject) -> tuple[object, ...]:
    return (
        f"{group['requests']:,}",
        _cost(group["cost"]),
        *(f"{group[name]:,}" for name in ("unpriced_requests", "input_tokens", "cache_read_tokens", "output_tokens")),
        f"{group['success_rate']:g}%",
        *(duration(group[f"p{rank}_response_time_ms"]) for rank in (50, 95, 99)),
    )


def _cost(usd: float | None) -> str:
    return "unknown" if usd is None else about_dollars(usd, 4)
