"""`counterfoil-sdk retry` and `discard`: deal with records that the backend refused."""

from argparse import Namespace

from counterfoil_sdk.cli.terminal import say
from counterfoil_sdk.delivery.sender import Sender
from counterfoil_sdk.delivery.spool import Row, Spool
from counterfoil_sdk.errors import Warnings
from counterfoil_sdk.settings import Settings, load_settings

FLUSH_SECONDS = 600


def retry(arguments: Namespace) -> int:
    """Send refused records again, and all that are waiting."""
    settings = _settings()
    spool = Spool(settings)
    rows = _select_refused(spool, arguments.event_ids)
    for row in rows:
        if keys := row.record.get("event_metadata", {}).keys() & set(arguments.without):
            spool.strip(row, keys, "`retry --without`")
        spool.requeue(row)
    sender = Sender(settings, spool, Warnings())
    emptied = sender.flush(FLUSH_SECONDS)
    sender.stop(wait=1)
    results = [result for row in rows if (result := spool.row(row.id))]
    for row in results:
        say(f"{row.record['event_id']}  {row.state}" + (f"  {row.note}" if row.state == "refused" else ""))
    say("No record is waiting." if emptied else f"Records are still waiting: {sender.last_error or 'no receipt yet'}")
    return 0 if emptied and all(row.state == "delivered" for row in results) else 1


def discard(arguments: Namespace) -> int:
    """Delete refused records from the spool, for good."""
    spool = Spool(_settings())
    for row in _select_refused(spool, arguments.event_ids):
        spool.discard(row)
        say(f"{row.record['event_id']}  discarded")
    return 0


def _settings() -> Settings:
    settings = load_settings({})
    if not settings.api_key:
        raise ValueError("set COUNTERFOIL_API_KEY to the key that the records were made with")
    return settings


def _select_refused(spool: Spool, event_ids: list[str]) -> list[Row]:
    refused = {row.record["event_id"]: row for row in spool.refused()}
    if unknown := [event_id for event_id in event_ids if event_id not in refused]:
        raise ValueError(f"not a refused record of this key and backend: {', '.join(unknown)}")
    return [refused[event_id] for event_id in event_ids or refused]
