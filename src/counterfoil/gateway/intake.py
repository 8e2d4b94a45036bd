"""Takes in a request body: limited, inflated and read."""

import asyncio
import gzip
import io
import zlib

import zstandard

from counterfoil.core.errors import HttpError
from counterfoil.gateway.call import Call
from counterfoil.gateway.client import ClientConnection
from counterfoil.wire.request import ModelRequest

MAX_BODY = 64 << 20


async def read_body(client: ClientConnection) -> tuple[bytes, bool]:
    """Also tells whether it came compressed."""
    body = await client.read_body(MAX_BODY)
    encoding = client.info.headers.get("content-encoding", "identity").lower()
    if body and encoding != "identity":
        body = await asyncio.to_thread(_inflate, body, encoding)
    if body is None or len(body) > MAX_BODY:
        raise HttpError(413, "request_too_large", f"The request body is over the limit of 64 MiB ({MAX_BODY} bytes).")
    return body, encoding != "identity"


async def read_request(client: ClientConnection, call: Call) -> ModelRequest:
    body, was_compressed = await read_body(client)
    if was_compressed:
        call.note_edit("request_decoded")
    return call.endpoint.protocol.parse_request(call.endpoint, client.info.path, client.info.headers, body)


def _inflate(body: bytes, encoding: str) -> bytes:
    """Stops one byte past the limit."""
    try:
        match encoding:
            case "gzip" | "x-gzip":
                return gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY + 1)
            case "deflate":
                return zlib.decompressobj().decompress(body, MAX_BODY + 1)
            case "zstd":
                return zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(MAX_BODY + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise HttpError(400, "invalid_encoding", f"The request body is not valid {encoding} data.") from None
    raise HttpError(415, "unsupported_encoding", "`content-encoding` must be gzip, deflate or zstd.")
