"""Bills background responses, whose usage comes long after their call has been answered."""

import asyncio
import logging
import time
from urllib.parse import quote

from counterfoil.core.errors import HttpError
from counterfoil.gateway.call import Call
from counterfoil.gateway.errands import errand, fetch
from counterfoil.gateway.recorder import INTERRUPTED, Recorder
from counterfoil.gateway.stored import StoredObjects
from counterfoil.upstream.base import Upstream
from counterfoil.wire.responses import CREATE_RESPONSE

logger = logging.getLogger(__name__)

_FIRST_POLL_SECONDS = 2.0
_LONGEST_POLL_SECONDS = 30.0
_GIVE_UP_SECONDS = 24 * 3600
_LOST = HttpError(504, "background_response_lost", "The provider never gave the result of this background response.")


class BackgroundPoller:
    """Each response has a second record, which stays open until we or the client have seen its result."""

    def __init__(self, upstream: Upstream, recorder: Recorder, stored: StoredObjects) -> None:
        self._upstream = upstream
        self._recorder = recorder
        self._stored = stored
        self._open: dict[str, tuple[Call, asyncio.Task[None]]] = {}

    def follow(self, parent: Call) -> None:
        """Takes over the bill of a call that has ended while its provider works on."""
        response_id = parent.meter.response_id
        if not (parent.target and response_id) or response_id in self._open:
            return
        call = errand(
            parent,
            "background",
            CREATE_RESPONSE,
            parent.target,
            f"/v1/responses/{quote(response_id, '', errors='replace')}",
        )
        call.request, call.asked, call.sent, call.hold = parent.request, parent.asked, parent.sent, parent.hold
        assert call.outbound is not None
        call.outbound.left = True
        try:
            self._recorder.begin(call)
        except HttpError as error:
            logger.warning("A background response is billed as an estimate: %s", error.message)
            return
        parent.billed_later = True
        self._stored.expect(call)
        self._open[response_id] = call, asyncio.create_task(self._poll(response_id, call))

    def take_result(self, look: Call) -> None:
        """Ends the record that waits for what `look` has just fetched, if there is one."""
        meter = look.meter
        if meter.response_id not in self._open or not meter.is_settled or (look.provider_status or 0) >= 300:
            return
        call, _ = self._open[meter.response_id]
        call.meter, call.tap, call.reply_body = meter, look.tap, look.reply_body
        call.provider_status, call.reply_headers = look.provider_status, look.reply_headers
        self._end(meter.response_id, None)

    def close(self) -> None:
        for response_id in list(self._open):
            self._end(response_id, INTERRUPTED)

    def _end(self, response_id: str, error: HttpError | None) -> None:
        call, poller = self._open.pop(response_id)
        poller.cancel()
        self._stored.claim(call)
        self._recorder.end(call, error)

    async def _poll(self, response_id: str, call: Call) -> None:
        assert call.target is not None
        pause = _FIRST_POLL_SECONDS
        while time.monotonic() - call.started < _GIVE_UP_SECONDS:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
            look = errand(call, "poll", CREATE_RESPONSE, call.target, call.info.path)
            try:
                await fetch(look, self._upstream, _LONGEST_POLL_SECONDS)
            except HttpError as error:
                logger.warning("A background response could not be fetched, and will be again: %s", error.message)
                continue
            if look.provider_status == 404:
                break
            self.take_result(look)
        self._end(response_id, _LOST)
