"""Runs `harbor run`, and interrupts it when Counterfoil closes the other end of standard input."""

import gc
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from .control import ERROR_PREFIX, send_listener

CLEAN_UP_SECONDS = 30


def _exit_when_closed(control: socket.socket) -> None:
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
        send_listener(control)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background server's children inherit it as ignored
    threading.Thread(target=_exit_when_closed, args=(control,), daemon=True).start()
    Path("job.json").write_text(sys.argv[1])

    gc.disable()  # importing makes many objects and no garbage
    from harbor.cli.main import app

    # Typer would build some hundred commands in order to run this one.
    app.registered_groups = []
    app.registered_commands = [command for command in app.registered_commands if command.name == "run"]
    [agent] = job["agents"]
    if agent["name"] == "terminus-2":
        from .terminus import skip_futile_retries

        skip_futile_retries()
    elif agent.get("skip_model_parsing"):
        # Such an adapter would spend seconds importing it only to guess a cost, and does without if it is absent.
        sys.modules["litellm"] = None  # type: ignore[assignment]
    gc.freeze()
    gc.enable()
    sys.argv = ["harbor", "run", "--config", "job.json", "--yes", "--quiet"]
    try:
        app()
    finally:
        sys.excepthook = _print_error  # in place of Typer's


def _print_error(kind: type[BaseException], error: BaseException, traceback: object) -> None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    print(f"{ERROR_PREFIX}{error}", file=sys.stderr)


if __name__ == "__main__":
    main()
