"""A chat server on 127.0.0.1, whose replies each test chooses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path, "key": self.headers["Authorization"]})
        reply = self.server.reply(request["messages"][-1]["content"])
        status, body = reply if isinstance(reply, tuple) else (200, completion(reply))
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def completion(reply):
    fields = {"content": reply} if isinstance(reply, str) else dict(reply)
    return {"choices": [{"finish_reason": fields.pop("finish_reason", "stop"), "message": fields}]}


class Server(ThreadingHTTPServer):
    """`reply` turns the last message into a text, a message's fields, or a status and a body."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.reply = [], lambda _: "It ended well."
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.flags = (f"--server={self.url}", "--model=org/mock-7b")

    @property
    def chats(self):
        return ["\n".join(message["content"] for message in request["messages"]) for request in self.requests]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()
