"""A stdio server that starts at once and misbehaves on request. With `old`, it knows only the older generation."""

import json
import os
import signal
import subprocess
import sys
import threading

cancelled, held, lock = [], [], threading.Lock()


def say(**message):
    with lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def release():
    while held:
        request_id, result = held.pop()
        say(id=request_id, result=result)


def call(request_id, name, arguments, meta):
    result = {"arguments": arguments, "pid": os.getpid(), "cancelled": cancelled, "held": len(held)}
    match name:
        case "hold":
            held.append((request_id, result))
            if "progressToken" in meta:
                say(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": 1})
            return
        case "release":
            release()
        case "crash":
            print("Out of", os.environ["TOKEN"], file=sys.stderr, flush=True)
            os._exit(3)
        case "flood":
            result = {"text": "x" * 300_000}
        case "environment":
            result = {"env": dict(os.environ), "cwd": os.getcwd()}  # noqa: PTH109
        case "announce":
            say(id=request_id, result={})
            say(method="notifications/tools/list_changed")
            return
        case "breed":
            result["children"] = [subprocess.Popen(["sleep", "60"], start_new_session=new).pid for new in (False, True)]
        case "dig in":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            threading.Timer(60, print).start()  # so that the end of its input does not end it
        case "picture":
            result = {"content": [{"type": "image", "data": "QUJD" * 100}, {"type": "text", "text": "A cat"}]}
    say(id=request_id, result=result)


print("A greeting that is no JSON", flush=True)
for line in sys.stdin:
    message = json.loads(line)
    method, params = message.get("method"), message.get("params", {})
    if method == "tools/call":
        call(message["id"], params["name"], params.get("arguments"), params.get("_meta", {}))
    elif method == "notifications/release":
        release()
    elif method == "notifications/cancelled":
        cancelled.append(params["requestId"])
    elif method == "initialize" or (method == "server/discover" and "old" not in sys.argv):
        say(id=message["id"], result={"protocolVersion": "2025-11-25"})
    elif "id" in message:
        say(id=message["id"], error={"code": -32601, "message": "The server's own words"})
