"""Files that others wrote and named, which no browser may take for a page."""

import re
from collections.abc import Iterator

from fastapi.responses import StreamingResponse

_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]+")


def attachment(name: str, chunks: Iterator[bytes]) -> StreamingResponse:
    headers = {"content-disposition": f'attachment; filename="{_UNSAFE.sub("_", name)[-120:]}"'}
    return StreamingResponse(chunks, 200, headers, "application/octet-stream")
