"""Takes in a task archive, for jobs to name."""

import asyncio
import hashlib
import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from counterfoil.clock import now_us
from counterfoil.errors import HttpError
from counterfoil.runs.workshop import Workshop
from counterfoil.services.desk import Desk
from counterfoil.services.jobs.shapes import UPLOADED
from counterfoil.store.jobs.archives import Archive, bytes_uploaded, find_archive, save_archive
from counterfoil.store.jobs.shelf import Shelf, ShelfUnavailable
from counterfoil.wire.jsontext import JsonObject

_FULL_ARCHIVES_PER_MEMBER = 20


async def take_upload(shop: Workshop, desk: Desk, body: AsyncIterator[bytes]) -> JsonObject:
    """The same bytes from the same key get the same URL, so a repeated submission is the same request."""
    digest, limit_mb = hashlib.sha256(), shop.settings.max_archive_mb
    try:
        shop.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=shop.folder, prefix="upload-") as file:
            async for piece in body:
                if file.tell() + len(piece) > limit_mb << 20:
                    raise HttpError(413, "request_too_large", f"An archive may be up to {limit_mb} MiB.")
                digest.update(piece)
                file.write(piece)
            file.flush()
            if not (size := file.tell()):
                raise HttpError(422, "invalid_request", "The request body must be the archive: a tar.gz or a zip.")
            name = f"archive-{shop.secret.fingerprint(f'{desk.caller.key_id} {digest.hexdigest()}')}"
            assert desk.caller.member_id is not None
            archive = Archive(name, desk.caller.member_id, desk.caller.key_id, size, shop.settings.artifacts, now_us())
            await asyncio.to_thread(_keep, desk, archive, Path(file.name), limit_mb * _FULL_ARCHIVES_PER_MEMBER)
    except OSError as error:
        raise ShelfUnavailable(error) from error
    return {"task_archive_url": UPLOADED + name, "size": size, "sha256": digest.hexdigest()}


def _keep(desk: Desk, archive: Archive, file: Path, allowance_mb: int) -> None:
    with desk.database.read() as connection:
        earlier, held = find_archive(connection, archive.id), bytes_uploaded(connection, archive.member_id)
    if earlier is None:
        if held + archive.size > allowance_mb << 20:
            message = f"A member's archives may take up {allowance_mb:,} MiB. Each expires a week after its last use."
            raise HttpError(429, "too_many_archives", message)
        Shelf(archive.shelf, desk.data_dir).put(file, archive.id)
    with desk.database.write() as connection:
        save_archive(connection, replace(earlier, used_us=archive.used_us) if earlier else archive)
        desk.audit(connection, "archive", "create", archive.id, size=archive.size)
