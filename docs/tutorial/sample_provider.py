"""A stand-in model provider for the tutorial. It gives the same answer to every Chat Completions request."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

MESSAGE = {"role": "assistant", "content": "Hello from the sample provider."}
RESPONSE = {
    "id": "sample-1",
    "object": "chat.completion",
    "model": "sample-model",
    "choices": [{"index": 0, "message": MESSAGE, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 400, "total_tokens": 410},
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        body = json.dumps(RESPONSE).encode() + b"\n"
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    print(f"The sample provider is listening on http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
