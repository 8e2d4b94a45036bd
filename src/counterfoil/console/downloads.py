"""Files, which no browser may take for a page whoever wrote and named them."""

import re
from collections.abc import Iterable

from fastapi.responses import StreamingResponse

_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]+")


def attachment(name: str, chunks: Iterable[bytes]) -> StreamingResponse:
    headers = {"content-disposition": f'attachment; filename="{_UNSAFE.sub("_", name)[-120:]}"'}
    return StreamingResponse(chunks, 200, headers, "application/octet-stream")
