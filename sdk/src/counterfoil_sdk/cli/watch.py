"""`counterfoil-sdk watch`: prints the UDP messages that audit clients on this machine send."""

import json
import socket
import time
from argparse import Namespace

from counterfoil_sdk.cli.terminal import say
from counterfoil_sdk.delivery.desktop import HOST
from counterfoil_sdk.settings import load_settings

MAX_MESSAGE = 4096


def run(arguments: Namespace) -> int:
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
