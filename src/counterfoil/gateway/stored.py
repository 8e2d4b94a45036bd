"""Keeps each key's stored responses to itself. To the provider, every key of ours is the same customer."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from counterfoil.core.errors import HttpError
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import OwnerLookup
from counterfoil.wire import jsontext
from counterfoil.wire.request import ModelRequest, read_json_request
from counterfoil.wire.responses.request import find_references, get_conversation_id, stored_response_id

_MAX_ID = 1024
_MAX_IDS_PER_CALL = 1000
_RECENT_IDS = 20_000  # enough to cover those whose records are still in the journal
_POLL_SECONDS = 0.1


class StoredObjects:
    def __init__(self, owners: OwnerLookup, lag_seconds: float = 0) -> None:
        self._lag_seconds = lag_seconds
        self._owners_on_record = owners
        self._recent: OrderedDict[str, dict[int, str]] = OrderedDict()
        self._open: set[Call] = set()
        self._last_rounds: OrderedDict[tuple[int, str], str] = OrderedDict()  # by key, and the id of the first

    def follow_rounds(self, call: Call) -> None:
        """A stream that searched has the id of its first round, but only its last holds the whole exchange."""
        if not self._last_rounds:
            return
        asked, field = call.asked, "previous_response_id"
        named = jsontext.as_text(asked.get(field)) if asked else stored_response_id(call.info.path)
        if (last := self._last_rounds.get((call.caller.key_id, named))) is None:
            return
        if asked:
            call.asked = read_json_request(jsontext.replace_member(asked.body, field, last))
        else:
            call.info.path = call.info.path.replace(f"/responses/{named}", f"/responses/{last}")
        call.note_edit("web_search_intercepted")

    async def provider_of(self, response_id: str, key_id: int) -> str:
        owners = await self._awaited_owners([response_id], [response_id], key_id)
        if key_id not in owners.get(response_id, {}):
            raise _not_found()
        return owners[response_id][key_id]

    async def check_references(self, call: Call, request: ModelRequest) -> set[str]:
        """Gives the providers that keep them. An id that this gateway never saw is the admin's, as the account is."""
        references = find_references(request)
        if not references:
            return set()
        own = [reference.id for reference in references if reference.must_be_own]
        owners = await self._awaited_owners([reference.id for reference in references], own, call.caller.key_id)
        for reference in references:
            known = owners.get(reference.id)
            if call.caller.key_id not in known if known else reference.must_be_own and not call.caller.is_admin:
                raise _not_found()
        return {provider for object_id in own for provider in owners[object_id].values()}

    def expect(self, call: Call) -> None:
        """A stream names its response long before it ends, and the client may ask for it at once."""
        self._open.add(call)

    def claim(self, call: Call) -> None:
        """Notes what the provider now keeps for the key of a call that has ended."""
        if call not in self._open:
            return
        self._open.remove(call)
        request, meter = call.request, call.meter
        if not (request and call.target and meter.response_id) or call.translation:
            return
        ids = [get_conversation_id(request)]
        if request.get("store") is not False or request.get("background") is True:
            ids += [meter.response_id, *meter.item_ids[:_MAX_IDS_PER_CALL]]
        call.stored_ids = tuple(filter(_is_usable, dict.fromkeys(ids)))
        for object_id in call.stored_ids:
            self._recent.setdefault(object_id, {})[call.caller.key_id] = call.target.provider.name
        while len(self._recent) > _RECENT_IDS:
            self._recent.popitem(last=False)
        shown_id = call.shown.meter.response_id if call.shown else ""
        if _is_usable(shown_id) and shown_id != meter.response_id and meter.response_id in call.stored_ids:
            self._last_rounds[call.caller.key_id, shown_id] = meter.response_id
            if len(self._last_rounds) > _RECENT_IDS:
                self._last_rounds.popitem(last=False)

    async def _awaited_owners(
        self, ids: Sequence[str], own: Sequence[str], key_id: int
    ) -> Mapping[str, Mapping[int, str]]:
        """The record that names one of the key's `own` may still be in another node's journal."""
        deadline, owners = time.monotonic() + self._lag_seconds, await self._owners(ids, key_id)
        while time.monotonic() < deadline and (unknown := [each for each in own if not owners[each]]):
            await asyncio.sleep(_POLL_SECONDS)
            owners = {**owners, **await self._owners(unknown, key_id)}
        return owners

    async def _owners(self, ids: Sequence[str], key_id: int) -> Mapping[str, Mapping[int, str]]:
        found = {object_id: dict(self._recent.get(object_id, {})) for object_id in ids}
        for call in self._open:
            if call.target and call.meter.response_id in found:
                found[call.meter.response_id][call.caller.key_id] = call.target.provider.name
        if unsure := [object_id for object_id in found if key_id not in found[object_id] and _is_usable(object_id)]:
            for object_id, owners in (await asyncio.to_thread(self._owners_on_record, unsure)).items():
                found[object_id].update(owners)
        return found


def _is_usable(object_id: str) -> bool:
    return 0 < len(object_id) <= _MAX_ID and object_id.isascii() and object_id.isprintable()


def _not_found() -> HttpError:
    return HttpError(404, "response_not_found", "This key has no stored response, item or conversation with that id.")
