"""`counterfoil verify`."""

import sys
from collections.abc import Callable
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from counterfoil.cli.options import DatabaseUrl, DataDir, is_on_command_line, resolve_data_dir
from counterfoil.cli.terminal import counted, printable, progress_bar
from counterfoil.cli.trust import read_checkpoint, read_verifier_key
from counterfoil.core.clock import iso
from counterfoil.core.errors import CounterfoilError, stack_trace
from counterfoil.ledger.errors import Tampered, Unverifiable

if TYPE_CHECKING:
    from counterfoil.ledger.purges import DeclaredPurge
    from counterfoil.ledger.verifier import Report, TrustAnchors

_TAMPERED, _UNCHECKED = 1, 2
_PURGED = {"usage": "", "row": "the log rows of ", "content": "the content of "}


def verify(
    context: typer.Context,
    export: Annotated[
        Path | None,
        typer.Argument(
            help="An evidence bundle, an export of SDK records, or a job's directory.", show_default="the database"
        ),
    ] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="A checkpoint that you saved earlier.")] = None,
    key: Annotated[str | None, typer.Option(metavar="VKEY", help="The verifier key, or a file with it.")] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Check that nothing was changed or removed. Exits with 0 if intact, 1 if tampered with, 2 if it cannot tell."""
    from counterfoil.ledger.verifier import TrustAnchors

    def check() -> "Report":
        typed = [name for name in ("export", "data_dir", "database_url") if is_on_command_line(context, name)]
        if export and len(typed) > 1:
            raise Unverifiable("Give either a file or a database.")
        trust = TrustAnchors(
            None if key is None else read_verifier_key(key), read_checkpoint(checkpoint) if checkpoint else None
        )
        url = None if typed == ["data_dir"] else database_url
        return _check_file(export, trust) if export else check_stored(resolve_data_dir(data_dir), url, trust)

    run_check(check)


def run_check(check: Callable[[], "Report"]) -> None:
    """Run a check and print its report. Exit with 1 if it finds tampering, and with 2 if it cannot tell."""
    try:
        _print_report(check())
    except Tampered as error:
        print(f"TAMPERED. {printable(str(error))}")
        sys.exit(_TAMPERED)
    except Exception as error:  # noqa: BLE001 - Python's own exit code would say "tampered"
        reason = str(error) if isinstance(error, CounterfoilError) else f"\n{stack_trace(error)}"
        print(f"counterfoil: could not check. {printable(reason)}", file=sys.stderr)
        sys.exit(_UNCHECKED)


def _check_file(path: Path, trust: "TrustAnchors") -> "Report":
    from counterfoil.formats.bundle import check_bundle
    from counterfoil.formats.job_artifacts import RECEIPT, check_job_directory
    from counterfoil.formats.sdk_export import check_export, is_export

    try:
        if (path / RECEIPT).exists():
            return check_job_directory(path, trust)
        with (
            path.open("rb", buffering=1 << 20) as file,
            progress_bar("Verifying", lambda: path.stat().st_size) as advance,
        ):
            if is_export(cast(BufferedReader, file).peek()):
                return check_export(file.read(), trust)
            return check_bundle(file, trust, advance)
    except IsADirectoryError:
        raise Unverifiable(f"{path}: is a directory. For a data directory, pass --data-dir.") from None
    except OSError as error:
        raise Unverifiable(f"{path}: cannot be read: {error.strerror}") from None
    except Unverifiable as error:
        raise Unverifiable(f"{path}: {error}") from None


def check_stored(data_dir: Path, url: str | None, trust: "TrustAnchors") -> "Report":
    from counterfoil.store.database import open_read_only
    from counterfoil.store.ledger.verify import check_database, steps

    database = open_read_only(data_dir, url)
    with database.snapshot() as connection, progress_bar("Verifying", lambda: steps(connection)) as advance:
        report = check_database(connection, trust, advance)
    database.close()
    return report


def _print_report(report: "Report") -> None:
    shown = "" if report.records == report.size else f"{report.records:,} of "
    print(f"Intact: {shown}{report.size:,} entries checked.")
    sections = {
        "Purges": [] if report.purges is None else list(map(_describe_purge, report.purges)) or ["None."],
        "Established": report.established,
        "Not established": report.not_established,
    }
    for heading, lines in sections.items():
        if lines:
            print(f"\n{heading}:", *(printable(line).replace("\n", " ") for line in lines), sep="\n  ")


def _describe_purge(declared: "DeclaredPurge") -> str:
    purge = declared.purge
    if purge.log_types:
        which = f"from before {iso(purge.before_us)} ({', '.join(purge.log_types)})"
    else:
        ranges = [str(first) if first == last else f"{first}-{last}" for first, last in purge.ranges]
        which = f"(entries {', '.join(ranges[:10])}{', ...' * (len(ranges) > 10)})"
    who = f"{purge.reason} by {declared.member or 'the operator'}"
    what = f"{_PURGED[purge.part]}{counted(purge.records, 'record')} {which}"
    return f"Entry {declared.position}, {iso(declared.timestamp_us)}: {who} removed {what}."
