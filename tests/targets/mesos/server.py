"""HTTP on loopback for a stand-in master, given by its number, or an agent."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.targets.mesos.agent import Agent

HEARTBEAT = 1


def serve(cluster, role):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.cluster, server.role = cluster, role
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    return server


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])).decode()))

    def handle(self):
        try:
            super().handle()
        except (ConnectionError, json.JSONDecodeError):
            return  # Tests kill the daemon at any moment.

    def log_message(self, *_):
        pass

    def _answer(self, call):
        cluster, role = self.server.cluster, self.server.role
        if cluster.silent and not isinstance(role, Agent):
            self.rfile.read()
            return
        with cluster.lock:
            is_agent = isinstance(role, Agent)
            status, body = (
                role.answer(call) if is_agent else cluster.answer(role, self.path, self.headers, call)
            )
            events = getattr(body, "stream", None)
            self.send_response(status)
            if events:
                self.send_header("Mesos-Stream-Id", body.stream_id)
        if events:
            self._stream(cluster, body, events)
            return
        if status == 307:
            self.send_header("Location", body)
        text = json.dumps(body).encode() if status == 200 else body.encode()
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def _stream(self, cluster, framework, events):
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        try:
            while event := self._next(events):
                record = json.dumps(event, ensure_ascii=False).encode()
                framed = b"%d\n%s" % (len(record), record)
                # Every record is cut, inside its length and inside its body.
                for chunk in () if cluster.silent else (framed[:1], framed[1:9], framed[9:]):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
        finally:
            with cluster.lock:
                if framework.stream is events:
                    cluster.disconnect(framework)

    def _next(self, events):
        try:
            return events.get(timeout=HEARTBEAT)
        except queue.Empty:
            return {"type": "HEARTBEAT"}
