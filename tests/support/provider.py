"""A scripted model provider on loopback: the only thing that the tests mock."""

import json
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer


class Exchange(BaseHTTPRequestHandler):
    """One request that reached the provider, and the means to answer it well or badly."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.received.append(Received(self.command, self.path, self.headers, self.body))
        try:
            self.server.script(self)
        except ConnectionError:
            self.close_connection = True  # the gateway hung up, as several tests want it to

    do_GET = do_POST = do_DELETE = do_CONNECT = serve

    def log_message(self, *args):
        pass

    @property
    def json(self):
        return json.loads(self.body)

    def reply(self, body, status=200, headers=None, content_type="application/json"):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.start_response(status, {"content-type": content_type, "content-length": len(body), **(headers or {})})
        self.wfile.write(body)

    def stream(self, pieces, headers=None):
        self.start_stream(headers)
        for piece in pieces:
            self.write(piece)
        self.end_stream()

    def start_stream(self, headers=None):
        self.start_response(
            200, {"content-type": "text/event-stream", "transfer-encoding": "chunked", **(headers or {})}
        )

    def write(self, piece):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    def end_stream(self):
        self.wfile.write(b"0\r\n\r\n")

    def start_response(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def drop(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def wait_for_hang_up(self, timeout=30):
        self.close_connection = True
        readable, _, _ = select.select([self.connection], [], [], timeout)
        return bool(readable)


class Received:
    def __init__(self, method, path, headers, body):
        self.method, self.path, self.headers, self.body = method, path, headers, body

    @property
    def json(self):
        return json.loads(self.body)


class Provider(ThreadingHTTPServer):
    """Set `script` to a function of an `Exchange`; read what arrived from `received`."""

    request_queue_size = 512
    daemon_threads = True

    def __init__(self, tls=None, host="127.0.0.1"):
        super().__init__((host, 0), Exchange)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.origin = f"{'https' if tls else 'http'}://{host}:{self.server_port}"
        self.url = f"{self.origin}/v1"
        self.reset()

    def server_bind(self):
        TCPServer.server_bind(self)  # HTTPServer would look its own address up
        self.server_port = self.server_address[1]

    def reset(self):
        self.received = []
        self.script = lambda exchange: exchange.reply({"error": {"message": "the test set no script"}}, status=501)

    def replies(self, body, **options):
        self.script = lambda exchange: exchange.reply(body, **options)

    def streams(self, pieces, **options):
        self.script = lambda exchange: exchange.stream(pieces, **options)

    def __enter__(self):
        self._is_open, self._thread = True, threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self

    def _serve(self):
        """`serve_forever` would poll, which adds up over a session."""
        while self._is_open:
            self.handle_request()

    def __exit__(self, *exception):
        if self._is_open:
            self._is_open = False
            socket.create_connection(self.server_address).close()  # which wakes the thread
            self._thread.join()
            self.server_close()


def event(data, name=None):
    """One server-sent event."""
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return (f"event: {name}\n" if name else "").encode() + f"data: {text}\n\n".encode()


def named_events(*payloads):
    """Events as Anthropic and the Responses API send them, each named after its type."""
    return [event(payload, payload["type"]) for payload in payloads]
