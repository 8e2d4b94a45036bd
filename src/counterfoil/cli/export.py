"""`counterfoil export`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from counterfoil.cli import filters
from counterfoil.cli.options import DatabaseUrl, DataDir, operator_desk
from counterfoil.cli.terminal import printable, progress_bar
from counterfoil.errors import ConfigError

_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def export(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The file to write.", show_default="stdout")] = None,
    format: Annotated[str | None, typer.Option(help="csv or jsonl.", show_default="by the file's name, or csv")] = None,
    bodies: Annotated[bool, typer.Option("--bodies", help="Add each request and reply. Needs jsonl.")] = False,
    start_date: filters.Since = None,
    end_date: filters.Until = None,
    log_type: filters.LogType = None,
    model: filters.Model = None,
    provider: filters.Provider = None,
    workspace: filters.Workspace = None,
    user: filters.User = None,
    api_key: filters.Key = None,
    tag: filters.Tag = None,
    run: filters.Run = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Write one line for each call, oldest first."""
    from counterfoil.services.export import Export, ExportQuery

    by_name = _FORMATS.get(out.suffix.lower()) if out else None
    context.params["format"] = format or by_name or ("jsonl" if bodies else "csv")
    calls = Export(operator_desk(data_dir, database_url), filters.query_of(context, ExportQuery))
    written = 0
    with _opened(out) as file, progress_bar("Exporting", calls.count, hidden=file.isatty()) as advance:
        for chunk in calls.chunks():
            file.write(chunk.data)
            written += chunk.calls
            advance(chunk.calls)
    if out:
        print(f"Wrote {written:,} call{'s' * (written != 1)} to {printable(str(out))}.", file=sys.stderr)


@contextmanager
def _opened(out: Path | None) -> Iterator[BinaryIO]:
    """A file gets its name only once it is whole, so a failure leaves an earlier export as it was."""
    if out is None:
        yield sys.stdout.buffer
        return
    try:
        if out.exists() and not out.is_file():
            with out.open("wb") as device:
                yield device
            return
        unfinished = out.with_name(f".{out.name}.{os.getpid()}")
        try:
            unfinished.touch(mode=0o600)
            with unfinished.open("wb") as file:
                yield file
            unfinished.replace(out)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"{out}: cannot be written: {error.strerror}") from None
