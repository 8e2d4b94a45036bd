"""Measures a PDF, whose bytes say little about its tokens: a model reads each page's text and a picture of the page."""

import base64
import io
import logging
import time
from typing import NamedTuple

PDF_START = "JVBERi"  # "%PDF-" in base64

_MAX_BASE64 = 16 << 20
_MAX_PAGES = 200  # with more, the bound would be no lower than a context window
_MAX_PAGE_BYTES = 2 << 20  # of one page's drawing instructions
_MAX_CPU_SECONDS = 3


class PdfSize(NamedTuple):
    """The number of pages in a PDF, and the size of its text in UTF-8."""

    pages: int
    text_bytes: int


def measure_pdf(data: str) -> PdfSize | None:
    """Measure a PDF that is given in base64. Return None if it is damaged, locked or too large. This blocks."""
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its warnings quote the file
    deadline = time.thread_time() + _MAX_CPU_SECONDS

    def check_time(*_: object) -> None:
        if time.thread_time() > deadline:
            raise TimeoutError

    if len(data) > _MAX_BASE64:
        return None
    try:
        pages, text_bytes = pypdf.PdfReader(io.BytesIO(base64.b64decode(data))).pages, 0
        if not 0 < len(pages) <= _MAX_PAGES:
            return None
        for page in pages:
            if (contents := page.get_contents()) is not None and len(contents.get_data()) > _MAX_PAGE_BYTES:
                return None
            text_bytes += len(page.extract_text(visitor_operand_before=check_time).encode(errors="replace"))
            check_time()  # pypdf ignores errors inside a page's embedded forms
        return PdfSize(len(pages), text_bytes)
    except Exception:  # noqa: BLE001 - a damaged file can raise anything, and the context window then bounds it
        return None
