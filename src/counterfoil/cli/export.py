"""`counterfoil export`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from counterfoil.cli import filters
from counterfoil.cli.kept import kept_checkpoint
from counterfoil.cli.options import DatabaseUrl, DataDir, notary_of, operator_desk
from counterfoil.cli.terminal import counted, printable, progress_bar
from counterfoil.errors import ConfigError
from counterfoil.files import written_whole

_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".bundle": "bundle"}


def export(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The file to write.", show_default="stdout")] = None,
    format: Annotated[
        str | None, typer.Option(help="csv, jsonl or bundle.", show_default="by the file's name, or csv")
    ] = None,
    bodies: Annotated[bool, typer.Option("--bodies", help="Add each request and reply. Not in csv.")] = False,
    checkpoint: Annotated[Path | None, typer.Option(help="One that the bundle will be verified against.")] = None,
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
    """Write one line for each call, oldest first, or an evidence bundle for a run or a period."""
    from counterfoil.services.evidence import Bundle, BundleQuery
    from counterfoil.services.export import Export, ExportQuery

    by_name = _FORMATS.get(out.suffix.lower()) if out else None
    context.params["format"] = format or by_name or ("jsonl" if bodies else "csv")
    is_bundle = context.params["format"] == "bundle"
    desk = operator_desk(data_dir, database_url)
    source: Bundle | Export
    if is_bundle:
        if any((log_type, model, provider, workspace, user, api_key, tag)):
            raise ConfigError("A bundle leaves nothing out, so its only filters are --run, or --since and --until.")
        context.params["kept_size"] = kept_checkpoint(checkpoint).size if checkpoint else None
        source = Bundle(desk, notary_of(desk, data_dir), filters.query_of(context, BundleQuery))
    elif checkpoint or context.params["format"] not in _FORMATS.values():
        raise ConfigError(
            "--checkpoint: needs --format bundle" if checkpoint else "--format: must be csv, jsonl or bundle"
        )
    else:
        source = Export(desk, filters.query_of(context, ExportQuery))
    written = 0
    with _opened(out) as file, progress_bar("Exporting", source.count, hidden=file.isatty()) as advance:
        for chunk in source.chunks():
            file.write(chunk.data)
            written += chunk.calls
            advance(chunk.calls)
    if out:
        print(f"Wrote {counted(written, 'record' if is_bundle else 'call')} to {printable(str(out))}.", file=sys.stderr)


@contextmanager
def _opened(out: Path | None) -> Iterator[BinaryIO]:
    if out is None:
        yield sys.stdout.buffer
        return
    try:
        is_device = out.exists() and not out.is_file()
        with out.open("wb") if is_device else written_whole(out) as file:
            yield file
    except OSError as error:
        raise ConfigError(f"{out}: cannot be written: {error.strerror}") from None
