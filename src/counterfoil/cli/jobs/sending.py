"""Sends an order to the server."""

import asyncio
import uuid
from pathlib import Path

from counterfoil.cli.jobs.orders import Order
from counterfoil.cli.jobs.server import ALL_JOBS, Away, Server
from counterfoil.cli.terminal import say
from counterfoil.errors import ConfigError
from counterfoil.gateway.visit import MAX_LABEL
from counterfoil.wire.jsontext import JsonObject


def headers_of(correlation_id: str | None, idempotency_key: str | None) -> dict[str, str]:
    """There is always an idempotency key, so that a request whose reply was lost can be repeated."""
    for option, value in {"--correlation-id": correlation_id, "--idempotency-key": idempotency_key}.items():
        if value and (len(value) > MAX_LABEL or not value.isprintable()):
            raise ConfigError(f"{option}: may be up to {MAX_LABEL} printable characters")
    headers = {"idempotency-key": idempotency_key or uuid.uuid4().hex}
    return headers | {"x-correlation-id": correlation_id} if correlation_id else headers


async def send(server: Server, order: Order, headers: dict[str, str]) -> JsonObject:
    """Gives the job's ticket."""
    await server.get(ALL_JOBS, params={"page_size": 1})  # a wrong address or key shows before a long upload
    body = order.body
    if archive := order.upload:
        uploaded = await server.patiently(lambda: _upload(server, archive))
        body = body | {"metadata": {"task_archive_url": uploaded["task_archive_url"]}}
    try:
        return await server.post(order.route, json=body, headers=headers)
    except (asyncio.CancelledError, Away):
        say(f"The job may have been taken. This shows it: {server.command('list')}")
        raise


async def _upload(server: Server, archive: Path) -> JsonObject:
    if (megabytes := archive.stat().st_size >> 20) >= 5:
        say(f"Uploading {megabytes:,} MiB.")
    with archive.open("rb") as file:
        headers = {"content-type": "application/octet-stream"}
        return await server.once("POST", "/sandbox/harbor/v2/archives", data=file, headers=headers)
