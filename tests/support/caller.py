"""The program of tests/support/recording.py."""

import http.client
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor


def make(call):
    connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    headers = call.get("headers") or {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    body = json.dumps(call["body"]).replace("$KEY", os.environ["OPENAI_API_KEY"]) if "body" in call else None
    connection.request("POST" if body else "GET", call["path"], body, headers)
    reply = connection.getresponse()
    try:
        return reply.status, reply.read().decode()
    except http.client.IncompleteRead as cut:
        return reply.status, f"{cut.partial.decode()}<cut>"


if __name__ == "__main__":
    with ThreadPoolExecutor(20) as pool:
        steps = (step if isinstance(step, list) else [step] for step in json.load(sys.stdin))
        print(json.dumps([reply for step in steps for reply in pool.map(make, step)]))
