"""Masks secrets in the transcripts and logs of a trial. The files that its agent made stay as they are."""

import os
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import NamedTemporaryFile

from counterfoil.records.privacy import PrivacyFilter

_PART_BYTES = 4 << 20
_SNIFFED_BYTES = 8192


def mask_transcripts(trial_directory: Path, privacy: PrivacyFilter) -> None:
    """Mask every text file in Harbor's job directory, except for those that it collected from the sandbox."""
    for parent, directories, names in os.walk(trial_directory):
        match Path(parent).relative_to(trial_directory).parts:
            case [_] | [_, "steps", _] if "artifacts" in directories:
                directories.remove("artifacts")
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink() and path.is_file():
                _mask_file(path, privacy)


def _mask_file(path: Path, privacy: PrivacyFilter) -> None:
    def is_json(line: bytes) -> bool:
        return path.suffix == ".json" or (line.startswith(b'{"') and line.rstrip().endswith(b"}"))

    with path.open("rb") as file:
        if b"\0" in file.read(_SNIFFED_BYTES) and path.suffix not in (".txt", ".log"):
            return
        file.seek(0)
        with NamedTemporaryFile(dir=path.parent, delete=False) as masked:
            for lines in iter(partial(file.readlines, _PART_BYTES), []):
                for are_json, group in groupby(lines, is_json):
                    masked.write(privacy.file_part(b"".join(group), is_json=are_json))
    Path(masked.name).replace(path)
