"""`counterfoil record` and `counterfoil replay`."""

import gc
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil import money
from counterfoil.cli.opening import kept_run
from counterfoil.cli.options import ConfigFile, Upstream
from counterfoil.cli.receipt import print_receipt
from counterfoil.cli.terminal import counted, say
from counterfoil.errors import ConfigError

if TYPE_CHECKING:
    from counterfoil.config import Config
    from counterfoil.server.private import Outcome

Command = Annotated[
    list[str] | None, typer.Argument(metavar="-- CMD...", help="The command to run.", show_default=False)
]
BudgetUsd = Annotated[str | None, typer.Option(metavar="USD", help="A strict cap.", show_default="none")]
Subscription = Annotated[bool, typer.Option("--subscription", help="The agent is signed in. Pass on its own login.")]


def record(
    out: Annotated[Path, typer.Option("--out", "-o", help="The recording to write, such as run.cfr.")],
    command: Command = None,
    budget: BudgetUsd = None,
    config: ConfigFile = None,
    upstream: Upstream = None,
    subscription: Subscription = False,
) -> None:
    """Run a command behind a private gateway, and record its model calls."""
    gc.disable()  # until it is ready: imports make many objects and no garbage
    cap = None if budget is None else money.parsed(budget, "--budget")

    from counterfoil.server.private import Plan, run_privately

    outcome = run_privately(Plan(command or [], os.environ, _providers(config, upstream, subscription), cap, out))
    _print_outcome(outcome, cap, out)
    sys.exit(outcome.exit_status or int(outcome.failure is not None))


def replay(
    file: Annotated[Path, typer.Argument(help="A recording, or a sidecar's folder.")],
    command: Command = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="FIELD", help="Such as user or messages.*.name.")] = None,
    ignore_pattern: Annotated[list[str] | None, typer.Option(metavar="REGEX", help="Text that may differ.")] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Do not ignore what Claude Code and Codex always change.")
    ] = False,
    live: Annotated[bool, typer.Option("--live", help="From the first miss on, call the provider and record.")] = False,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The recording that --live writes.")] = None,
    budget: BudgetUsd = None,
    config: ConfigFile = None,
    upstream: Upstream = None,
    subscription: Subscription = False,
) -> None:
    """Run a command against a recording, with no provider and no cost."""
    gc.disable()
    if live and out is None:
        raise ConfigError("--live needs --out. It may name the same file.")
    if not live and any((out, budget, config, upstream, subscription)):
        raise ConfigError("--out, --budget, --config, --upstream and --subscription need --live.")
    cap = None if budget is None else money.parsed(budget, "--budget")

    from counterfoil.replay.player import nobody
    from counterfoil.replay.volatile import Volatile
    from counterfoil.server.private import Plan, Replay, run_privately

    replaying = Replay(
        kept_run(file), Volatile.named(ignore or [], ignore_pattern or [], with_usual=not exact), live, say
    )
    providers = _providers(config, upstream, subscription) if live else nobody(replaying.run)
    outcome = run_privately(Plan(command or [], os.environ, providers, cap, out, replaying))
    replayed = [each for each in outcome.records if each.metadata.get("replayed")]
    answered = sum(
        each.parent_request_id is None and each.metadata.get("error_code") != "replay_miss" for each in replayed
    )
    misses = f" {counted(outcome.misses, 'request')} missed." if outcome.misses and not live else ""
    say(f"replayed {answered:,} of {counted(outcome.recorded_calls, 'call')}, at no cost.{misses}")
    if out:
        _print_outcome(outcome, cap, out)
    sys.exit(outcome.exit_status or int(bool(misses or outcome.failure)))


def _providers(path: Path | None, upstream: str | None, subscription: bool) -> "Config":
    from counterfoil.config import load_config
    from counterfoil.config.providers import subscriptions

    if subscription and path:
        raise ConfigError('--subscription takes no --config. In the file, give the provider auth = "client".')
    config = subscriptions(upstream) if subscription else load_config(path, upstream, os.environ)
    if not config.providers:
        raise ConfigError(
            "No provider is set up. Set OPENAI_API_KEY, ANTHROPIC_API_KEY or OPENROUTER_API_KEY, "
            "or pass --upstream, --config or --subscription."
        )
    return config


def _print_outcome(outcome: "Outcome", budget: int | None, out: Path) -> None:
    calls = counted(len(outcome.records), "call")
    if outcome.failure:
        say(outcome.failure)
    elif outcome.is_saved:
        say(f"recorded {calls} in {out}")
    else:
        say(f"no new call was answered, so {out} is left as it was.")
    if not outcome.records:
        say("no call came through. Does the command read OPENAI_BASE_URL or ANTHROPIC_BASE_URL?")
    print_receipt([each for each in outcome.records if not each.metadata.get("replayed")], budget)
