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

from .control import COMPLAINT, hand_out_listener

CLEAN_UP_SECONDS = 30


def _end_with(control: socket.socket) -> None:
    try:
        control.recv(1)
    finally:
        os.kill(os.getpid(), signal.SIGINT)  # Harbor then saves what the agent wrote, and removes its containers
        time.sleep(CLEAN_UP_SECONDS)
        os._exit(1)


def main() -> None:
    job = json.loads(sys.argv[1])
    control = socket.socket(fileno=os.dup(0))
    if "--jailed" in sys.argv:
        hand_out_listener(control)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a server in the background passes it on as ignored
    threading.Thread(target=_end_with, args=(control,), daemon=True).start()
    Path("job.json").write_text(sys.argv[1])

    gc.disable()  # importing makes many objects and no garbage
    from harbor.cli.main import app

    # Typer would build some hundred commands in order to run this one.
    app.registered_groups = []
    app.registered_commands = [command for command in app.registered_commands if command.name == "run"]
    [agent] = job["agents"]
    if agent["name"] == "terminus-2":
        from .terminus import give_up_on_a_lost_cause

        give_up_on_a_lost_cause()
    elif agent.get("skip_model_parsing"):
        # Such an adapter would spend seconds importing it only to guess a cost, and does without if it is absent.
        sys.modules["litellm"] = None  # type: ignore[assignment]
    gc.freeze()
    gc.enable()
    sys.argv = ["harbor", "run", "--config", "job.json", "--yes", "--quiet"]
    try:
        app()
    finally:
        sys.excepthook = _complain  # in place of Typer's


def _complain(kind: type[BaseException], error: BaseException, traceback: object) -> None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    print(f"{COMPLAINT}{error}", file=sys.stderr)


if __name__ == "__main__":
    main()
