"""Decides what is kept of one call's content, and takes it through the gate."""

import asyncio
import logging
import random
from collections.abc import Mapping

from counterfoil.core.errors import stack_trace
from counterfoil.records.blobs import Blob
from counterfoil.records.privacy import NOT_ASSEMBLED, PrivacyFilter
from counterfoil.records.record import Bodies
from counterfoil.wire.observer import StreamObserver
from counterfoil.wire.request import ModelRequest

logger = logging.getLogger(__name__)

CAPTURE_FAILED = Blob.of(b'{"_capture_failed":true}')
OFF_THE_LOOP_FROM = 32 << 10  # bytes

Reply = bytes | StreamObserver


class BodyCapture:
    """For a call that began with bodies on."""

    def __init__(self, privacy: PrivacyFilter, headers: Mapping[str, str]) -> None:
        self._privacy = privacy
        detailed = headers.get("x-log-full", "").lower() in ("true", "1")
        self.is_sampled = detailed or random.random() < privacy.settings.sampling_rate
        self._wants_raw = self.is_sampled and (detailed or privacy.settings.log_raw_stream)
        self.withheld_raw = False
        self._bodies = None if self.is_sampled else Bodies(sampled_out=True)

    @property
    def raw_limit(self) -> int | None:
        """How many bytes of a stream to keep as they came. 0 is no limit."""
        return self._privacy.settings.max_logged_body_bytes if self._wants_raw else None

    async def prepare(self, request: ModelRequest | None, reply: Reply) -> None:
        """Does the work of `bodies` in a thread, if there is enough of it to hold up other calls."""
        if self._bodies is not None:
            return
        effort = (
            len(reply)
            if not isinstance(reply, StreamObserver)
            else reply.size
            if self._wants_raw
            else reply.content_size
        )
        if request and effort + len(request.body) >= OFF_THE_LOOP_FROM:
            effort += self._privacy.masking_work(request.body, request.members)
        if effort >= OFF_THE_LOOP_FROM:
            await asyncio.to_thread(self.bodies, request, reply)

    def bodies(self, request: ModelRequest | None, reply: Reply) -> Bodies:
        if self._bodies is None:
            try:
                self._bodies = Bodies(
                    self._privacy.request(request) if request else None,
                    self._stream(reply) if isinstance(reply, StreamObserver) else self._privacy.response(reply),
                )
            except Exception as bug:  # noqa: BLE001 - the call keeps its reply and its record
                logger.error("The bodies of a call could not be kept:\n%s", stack_trace(bug))
                self._bodies = Bodies(CAPTURE_FAILED, CAPTURE_FAILED)
        return self._bodies

    def _stream(self, tap: StreamObserver) -> Blob | None:
        rebuilt = tap.accumulated()
        if self._wants_raw:
            if marker := self._privacy.truncated(tap.size):
                return marker
            # Frames cut a secret into scraps that no mask would find.
            self.withheld_raw = rebuilt is not None and self._privacy.would_mask(rebuilt)
            if not self.withheld_raw:
                return self._privacy.body_as_text(b"".join(tap.raw))
        return self._privacy.response(rebuilt or NOT_ASSEMBLED)
