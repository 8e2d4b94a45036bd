"""Prints a run, as Markdown tables or as JSON."""

import platform
import re
import sysconfig
from pathlib import Path
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table

from bench.results import GatewayResult, fraction, ratios_to_litellm, targets

TITLES = {
    "everything": "Everything on",
    "baseline": "Baseline",
    "tls": "Over TLS",
    "counterfoil": "Plain",
    "capped": "Capped",
    "bodies": "Bodies on",
    "litellm-rust": "LiteLLM Rust",
    "litellm": "LiteLLM Python",
    "smg": "SMG",
    "nginx": "nginx",
}
VERDICTS = {True: "[green]met[/]", False: "[red]missed[/]", None: "not measured"}
LABELS_AND_FORMATS = {
    "cpu_us": ("CPU per call, µs", ",.0f"),
    "added_ms": ("Added latency, ms", ",.2f"),
    "added_loaded_ms": ("Added under load, ms", ",.1f"),
    "idle_mb": ("Idle memory, MB", ",.0f"),
    "peak_mb": ("Peak memory, MB", ",.0f"),
    "start_s": ("Start, s", ".2f"),
}


def print_json(results: dict[str, GatewayResult], left_out: dict[str, str], settings: dict[str, Any]) -> None:
    report = {
        "machine": _machine(),
        "settings": settings,
        "gateways": results,
        "left_out": left_out,
        "ratios_to_litellm": ratios_to_litellm(results),
        "targets": list(targets(results)),
    }
    print(msgspec.json.format(msgspec.json.encode(report).decode()))


def print_tables(results: dict[str, GatewayResult], left_out: dict[str, str], settings: dict[str, Any]) -> None:
    # A fixed width, because a table that is folded to fit the terminal is no longer Markdown.
    console = Console(width=240, highlight=False)
    console.print(f"{_machine()}.")
    bodies = " Bodies are logged in Plain and Capped too." if settings["bodies"] else ""
    console.print(f"Rounds: {settings['rounds']}, with {settings['seconds']:g} s of load each.{bodies}")
    for name, reason in left_out.items():
        console.print(f"{TITLES[name]} was left out: {reason}.")
    _print_table(console, _figures_table(results))
    if "litellm" in results:
        console.print("In brackets: the ratio to the CPU of LiteLLM's Python path.")
    if ours := [result for result in results.values() if result.rows is not None]:
        rows, calls = sum(result.rows for result in ours), sum(result.calls for result in ours)
        console.print(f"Counterfoil wrote {rows:,} rows for {calls:,} calls.")
    if "everything" in results:
        _print_table(console, _targets_table(results))


def _print_table(console: Console, table: Table) -> None:
    # Rich fills the lines around a table with spaces, which would be pasted into the docs.
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


def _figures_table(results: dict[str, GatewayResult]) -> Table:
    columns = [Column(f"{TITLES[name]} {result.version}", justify="right") for name, result in results.items()]
    table = Table("Figure", "Workload", *columns, box=box.MARKDOWN)
    ratios = ratios_to_litellm(results)
    figures = dict.fromkeys(figure for result in results.values() for figure in result.figures)
    for kind, (label, number_format) in LABELS_AND_FORMATS.items():
        for figure in (figure for figure in figures if figure.rpartition(".")[2] == kind):
            cells = [
                (format(result.figures[figure], number_format) if figure in result.figures else "")
                + (
                    f" ({fraction(ratios[name][figure])})"
                    if kind == "cpu_us" and figure in ratios.get(name, ())
                    else ""
                )
                for name, result in results.items()
            ]
            table.add_row(label, figure.rpartition(".")[0], *cells)
    return table


def _targets_table(results: dict[str, GatewayResult]) -> Table:
    table = Table("Target", "Measured", "Verdict", box=box.MARKDOWN)
    for target in targets(results):
        table.add_row(target.goal, target.measured, VERDICTS[target.met])
    return table


def _machine() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = model[1] if model else platform.machine()
    is_optimised = "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "")
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return f"{cpu}, Linux {platform.release()}, {python} {'with' if is_optimised else 'without'} PGO"
