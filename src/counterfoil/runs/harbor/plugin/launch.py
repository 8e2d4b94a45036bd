"""Is `harbor run`, for as long as Counterfoil holds the other end of standard input open."""

import gc
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from .door import hand_out_listener

CLEAN_UP_SECONDS = 30


def _end_with(door: socket.socket) -> None:
    try:
        door.recv(1)
    finally:
        os.kill(os.getpid(), signal.SIGINT)  # Harbor then saves what the agent wrote, and removes its containers
        time.sleep(CLEAN_UP_SECONDS)
        os._exit(1)


def main() -> None:
    job = json.loads(sys.argv[1])
    door = socket.socket(fileno=os.dup(0))
    if "--jailed" in sys.argv:
        hand_out_listener(door)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a server in the background passes it on as ignored
    threading.Thread(target=_end_with, args=(door,), daemon=True).start()
    Path("job.json").write_text(sys.argv[1])

    gc.disable()  # importing makes many objects and no garbage
    from harbor.cli.main import app

    if job["agents"][0]["name"] == "terminus-2":
        from .terminus import give_up_on_a_spent_budget

        give_up_on_a_spent_budget()
    gc.freeze()
    gc.enable()
    sys.argv = ["harbor", "run", "--config", "job.json", "--yes", "--quiet"]
    app()


if __name__ == "__main__":
    main()
