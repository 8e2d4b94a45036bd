"""Sends UDP messages to this machine, for programs that show activity live. They do not confirm delivery."""

import json
import socket
import time

from counterfoil_sdk.errors import log
from counterfoil_sdk.settings import Settings

HOST = "127.0.0.1"
MAX_RULES = 8


def signal(settings: Settings, event: str, policy: str, **details: object) -> None:
    if not settings.desktop_ping:
        return
    message = json.dumps({"event": event, "policy": policy, **details, "ts": time.time()}).encode()
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
            udp.setblocking(False)
            udp.sendto(message, (HOST, settings.udp_port))
    except OSError as error:
        log.debug("counterfoil: a desktop signal was lost: %s", error)
