"""The `counterfoil-sdk` command. It exits with 0 for success, 1 for a failed check, and 2 for an error."""

import argparse
import sys
from pathlib import Path

from counterfoil_sdk import __version__
from counterfoil_sdk.cli import delivery, explain
from counterfoil_sdk.cli.terminal import printable
from counterfoil_sdk.errors import CounterfoilError


def main() -> int:
    arguments = _parser().parse_args()
    try:
        return int(arguments.run(arguments))
    except (CounterfoilError, OSError, ValueError, ImportError) as error:
        print(printable(f"counterfoil-sdk: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="counterfoil-sdk", epilog="Settings come from COUNTERFOIL_* variables.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: object) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    command = add("doctor", delivery.doctor)
    command.add_argument("--no-record", action="store_true", help="send nothing, not even the test record")

    command = add("explain", explain.run)
    command.add_argument("--export", type=Path, required=True, metavar="FILE", help="from /v1/logs/export?format=json")
    command.add_argument("--event-id", metavar="ID", help="the record (default: every record that matches)")
    command.add_argument("--prompt-file", type=Path, metavar="FILE", help="the prompt, as text or JSON")
    command.add_argument("--answer-file", type=Path, metavar="FILE", help="the answer, as text or JSON")
    command.add_argument("--commitment-key-file", type=Path, metavar="FILE", help="default: the client's own key")
    command.add_argument("--salt-sidecar", type=Path, metavar="FILE", help="default: COUNTERFOIL_SALT_SIDECAR")
    command.add_argument("--json", action="store_true", help="print the result as JSON")

    command = add("watch", delivery.watch)
    command.add_argument("--port", type=int, help="default: COUNTERFOIL_UDP_PORT or 9999; 0 picks a free one")

    command = add("retry", delivery.retry)
    command.add_argument("event_ids", nargs="*", metavar="EVENT_ID", help="default: every refused record")
    command.add_argument("--without", action="append", default=[], metavar="KEY", help="drop this metadata key first")

    command = add("discard", delivery.discard)
    command.add_argument("event_ids", nargs="+", metavar="EVENT_ID")
    return parser
