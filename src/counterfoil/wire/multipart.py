"""Reads and replaces one text field of a multipart form (RFC 7578), leaving its files untouched."""

import re
from email.message import Message

from counterfoil.core.errors import HttpError

MAX_PARTS = 1000
_MAX_PART_HEADERS = 8192


def parse_boundary(content_type: str) -> bytes:
    header = Message()
    header["content-type"] = content_type
    if not (boundary := header.get_boundary()):
        raise _malformed("its content type names no boundary")
    return boundary.encode()


def read_field(body: bytes, boundary: bytes, name: str) -> str | None:
    span = _find_field(body, boundary, name)
    return None if span is None else body[span].decode(errors="replace")


def replace_field(body: bytes, boundary: bytes, name: str, value: str) -> bytes:
    span = _find_field(body, boundary, name)
    return body if span is None else body[: span.start] + value.encode() + body[span.stop :]


def _find_field(body: bytes, boundary: bytes, name: str) -> slice | None:
    named = re.compile(rb'(?im)^content-disposition:.*;[ \t]*name="?%b"?[ \t]*(?:;|\r|$)' % re.escape(name.encode()))
    delimiter = b"--" + boundary
    position = body.find(delimiter)
    found = None
    for _ in range(MAX_PARTS + 1):
        if position < 0:
            raise _malformed("a boundary is missing")
        position += len(delimiter)
        if body.startswith(b"--", position):
            return found
        headers_end = body.find(b"\r\n\r\n", position, position + _MAX_PART_HEADERS)
        if headers_end < 0:
            raise _malformed("the headers of a part do not end")
        end = body.find(b"\r\n" + delimiter, headers_end + 2)
        if named.search(body, position, headers_end):
            if found is not None:
                raise _malformed(f"it has two `{name}` fields")
            found = slice(headers_end + 4, end)
        position = end + 2 if end >= 0 else -1
    raise _malformed(f"it has over {MAX_PARTS} parts")


def _malformed(reason: str) -> HttpError:
    return HttpError(400, "invalid_form", f"The request body is not a usable multipart form: {reason}.")
