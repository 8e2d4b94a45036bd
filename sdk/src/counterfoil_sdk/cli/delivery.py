"""The commands that check and repair the delivery of records: `doctor`, `retry`, `discard` and `watch`.

`retry` and `discard` deal with records that the backend refused. `watch` prints audit clients' local UDP messages.
"""

import json
import logging
import os
import socket
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from counterfoil_sdk.audit.client import AuditClient, build_scanner
from counterfoil_sdk.audit.values import load_key
from counterfoil_sdk.cli.terminal import say
from counterfoil_sdk.connections import Backend
from counterfoil_sdk.delivery.desktop import HOST
from counterfoil_sdk.delivery.repair import damaged_copies
from counterfoil_sdk.delivery.sender import Sender
from counterfoil_sdk.delivery.spool import FORMAT, Row, Spool
from counterfoil_sdk.errors import BackendError, CounterfoilError, Warnings, log
from counterfoil_sdk.rules import RULESET_VERSION, ruleset_hash
from counterfoil_sdk.settings import Settings, effective_mode, load_settings

OK, WARN, FAIL = "ok", "warn", "FAIL"
MAX_LISTED = 20
Results = Iterator[tuple[str, str]]

FLUSH_SECONDS = 600

MAX_MESSAGE = 4096


def doctor(arguments: Namespace) -> int:
    """Check the settings, the keys, the backend and the spool, and send one test record."""
    settings = load_settings({})
    log.addHandler(logging.NullHandler())  # from here on, each problem is a line of the report
    checks = {"rules": _rules, "API key": _api_key}
    if settings.api_key:
        checks |= {"commitments": _commitments, "backend": _backend, "mode": _mode}
        checks |= {} if arguments.no_record else {"test record": _test_record}
        checks |= {"chain": _chain, "spool": _spool}
    failed = False
    for name, check in checks.items():
        for level, text in _guarded(check(settings)):
            say(f"{level:<5} {name:<12} {text}")
            failed |= level == FAIL
    return int(failed)


def _guarded(results: Results) -> Results:
    try:
        yield from results
    except (CounterfoilError, OSError, ValueError, ImportError) as error:
        yield FAIL, str(error)


def _get(settings: Settings, path: str) -> dict[str, Any]:
    backend = Backend(settings.backend_url, settings.api_key or "")
    try:
        return backend.request("GET", path)
    finally:
        backend.close()


def _rules(settings: Settings) -> Results:
    build_scanner(settings).pii_signals("A sentence to try the models on.")
    extras = [f"Presidio with {settings.presidio_model}"] if settings.presidio_model else []
    extras += [f"classifier {settings.injection_classifier}"] if settings.injection_classifier else []
    yield OK, ", ".join([f"ruleset {RULESET_VERSION} ({ruleset_hash()[:12]})", *extras])


def _api_key(settings: Settings) -> Results:
    yield (OK, "set") if settings.api_key else (FAIL, "COUNTERFOIL_API_KEY is not set, so no record is kept")


def _commitments(settings: Settings) -> Results:
    _, path = load_key(settings)
    if settings.commitment_key:
        yield OK, "keyed with COUNTERFOIL_COMMITMENT_KEY"
    elif path is None:
        yield WARN, f"nothing can be proved: make {settings.commitment_key_file} usable, or set a key of your own"
    elif path != settings.commitment_key_file:
        yield WARN, f"keyed with {path}, since {settings.commitment_key_file} is unusable. Back it up"
    elif os.name == "posix" and path.stat().st_mode & 0o077:
        yield WARN, f"other users can read {path}: chmod 600 it"
    else:
        yield OK, f"keyed with {path}. Back it up: without it nothing can be proved"
    if salts := settings.salt_sidecar:
        nearest = next(each for each in (salts, *salts.parents) if each.exists())
        writable = os.access(nearest, os.W_OK) and nearest.is_file() == (nearest == salts)
        yield (OK, f"salted, with the salts in {salts}") if writable else (FAIL, f"{salts} cannot be written")


def _backend(settings: Settings) -> Results:
    health = _get(settings, "/v1/health")
    yield OK, f"{settings.backend_url} accepts the key, for workspace {health.get('workspace', '(unnamed)')}"


def _mode(settings: Settings) -> Results:
    workspace = _get(settings, "/v1/policies").get("sdk_enforcement") if settings.org_policy else None
    mode = effective_mode(settings.mode, workspace)
    remote = (workspace or "unset") if settings.org_policy else "not read"
    yield OK, f"{mode} (local: {settings.mode or 'unset'}, workspace: {remote}); answer scan: {settings.response_scan}"


def _test_record(settings: Settings) -> Results:
    with AuditClient(audit_required=True, org_policy=False, exit_timeout=0) as client:
        receipt = client.log_interaction("doctor", "doctor", event_type="doctor")
    yield OK, f"{receipt['event_id']} is record {receipt.get('seq')} of the chain"


def _chain(settings: Settings) -> Results:
    try:
        chain = _get(settings, "/v1/verify")
    except BackendError as error:
        yield WARN, f"not checked: {error}"
        return
    if chain.get("ok"):
        yield OK, f"the backend finds its {chain.get('count')} records unbroken"
    else:
        yield FAIL, f"broken at record {chain.get('first_broken_seq')}: {chain.get('detail')}"


def _spool(settings: Settings) -> Results:
    spool = Spool(settings)
    counts_by_route = spool.counts_by_route()
    ours = {count.state: count.records for count in counts_by_route if count.ours}
    counts = ", ".join(f"{ours.get(state, 0):,} {state}" for state in ("waiting", "refused", "delivered"))
    yield WARN if "waiting" in ours else OK, f"{settings.spool_path} (format {FORMAT}): {counts}"
    for count in counts_by_route:
        if not count.ours and count.state != "delivered":
            advice = f"{count.records:,} {count.state} under another key or URL ({count.url}): `retry` with those"
            yield (WARN, advice)
    if sum(count.records for count in counts_by_route if count.state != "delivered") >= settings.spool_max_rows:
        yield FAIL, "full, so new records are lost" if settings.spool_full == "warn" else "full, so calls are held back"
    for copy in damaged_copies(settings.spool_path):
        yield WARN, f"the spool was damaged and has been rebuilt. Delete {copy} once you no longer need it"
    if lost := spool.lost():
        yield WARN, f"{lost:,} lost so far because the spool was full"
    for row in spool.newest_stripped(MAX_LISTED):
        yield WARN, f"{row.record['event_id']} was {row.note}"
    for row in (refused := spool.refused())[:MAX_LISTED]:
        yield FAIL, f"{row.record['event_id']} was refused: {row.note}"
    if refused:
        yield FAIL, "send refused records again with `counterfoil-sdk retry`, or delete them with `discard`"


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


def watch(arguments: Namespace) -> int:
    """Show the desktop signal live, until Ctrl-C."""
    port = 0 if arguments.port == 0 else load_settings({"udp_port": arguments.port}).udp_port
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        try:
            udp.bind((HOST, port))
        except OSError as error:
            raise OSError(f"cannot listen on {HOST}:{port}: {error.strerror}") from None
        say(f"Listening on {HOST}:{udp.getsockname()[1]}. None of these messages is a receipt.")
        while True:
            say(f"{time.strftime('%H:%M:%S')}  {describe(udp.recv(65535))}")


def describe(datagram: bytes) -> str:
    try:
        message = json.loads(datagram) if len(datagram) < MAX_MESSAGE else None
    except (ValueError, RecursionError):
        message = None
    match message:
        case {"event": "evaluating", "policy": str(policy), "tokens": int(tokens)}:
            return f"evaluating     {policy:.32}  {tokens:,} tokens"
        case {"event": "hash_ok", "policy": str(policy), "delivery": str(delivery)}:
            return f"hash_ok        {policy:.32}  {delivery:.32}"
        case {"event": "policy_breach", "policy": str(policy), "rules": list(rules), **rest}:
            verdict = f"{rest.get('decision')!s:.32}: {rest.get('reason')!s:.32}"
            return f"policy_breach  {policy:.32}  {verdict} ({', '.join(f'{rule!s:.64}' for rule in rules[:8])})"
    return f"ignored        {len(datagram):,} bytes that are not a signal"
