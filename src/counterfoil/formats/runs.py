"""Reads a run from a recording or from a sidecar's directory."""

from pathlib import Path

from counterfoil.core.errors import ConfigError
from counterfoil.formats.recording import read_recording
from counterfoil.formats.sidecar import read_sidecar_directory
from counterfoil.records.record import CapturedRun


def read_run(path: Path) -> CapturedRun:
    try:
        return read_sidecar_directory(path) if path.is_dir() else read_recording(path)
    except OSError as error:
        raise ConfigError(f"{error.filename or path}: cannot be read: {error.strerror}") from None
