"""A loopback server that implements the OpenAI chat API and the Gemini API."""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

GEMINI_FINISH_REASONS = {"stop": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}


@dataclass
class Response:
    """A return value of `answer` that controls the HTTP response as well as the text."""

    text: str | None = ""  # the reply, or the error's message
    status: int = 200
    headers: dict = field(default_factory=dict)
    finish: str = "stop"  # an OpenAI `finish_reason`
    usage: tuple | None = (100, 20)  # input and output tokens
    body: object = None  # overrides the default body: bytes, or a JSON-serializable value
    drop: bool = False  # closes the connection without a response


@dataclass
class RecordedRequest:
    path: str
    headers: dict  # names in lower case
    body: dict
    port: int  # the client port, which identifies the connection


class ModelServer:
    """`with ModelServer(answer) as server:`, where `answer(prompt)` returns a str or a Response."""

    def __init__(self, answer):
        self.answer = answer
        self.prompts = []
        self.requests = []
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self._http.connections = set()
        self.gemini_url = f"http://127.0.0.1:{self._http.server_port}"
        self.openai_url = f"{self.gemini_url}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._http.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with contextlib.suppress(ConnectionError):  # tests kill their clients
            super().handle()
        self.server.connections.discard(self.connection)

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        raw = self.rfile.read(length)
        if len(raw) < length:
            raise ConnectionError
        body, owner = json.loads(raw), self.server.owner
        gemini = ":generateContent" in self.path
        prompt = body["contents"][-1]["parts"][0].get("text") if gemini else body["messages"][-1]["content"]
        headers = {name.lower(): value for name, value in self.headers.items()}
        owner.prompts.append(prompt)
        owner.requests.append(RecordedRequest(self.path, headers, body, self.client_address[1]))
        response = owner.answer(prompt)
        if isinstance(response, str):
            response = Response(response)
        if response.drop:
            raise ConnectionError
        if response.body is not None:
            self._send(response, response.body)
        elif response.status != 200:
            self._send(response, {"error": {"code": response.status, "message": response.text}})
        elif gemini:
            self._send(response, _build_gemini_body(response, self.path.rpartition("/")[2].partition(":")[0]))
        else:
            self._send(response, _build_openai_body(response, body["model"]))

    def _send(self, response, body):
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(payload), **response.headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.wfile.write(f"HTTP/1.1 {response.status} Status\r\n{head}\r\n".encode() + payload)


def _build_openai_body(response, model):
    message = {"role": "assistant", "content": response.text}
    choice = {"index": 0, "message": message, "finish_reason": response.finish}
    body = {
        "id": "1",
        "object": "chat.completion",
        "created": 1,
        "model": f"{model}-001",
        "choices": [choice],
    }
    if response.usage:
        names = ("prompt_tokens", "completion_tokens", "total_tokens")
        body["usage"] = dict(zip(names, (*response.usage, sum(response.usage)), strict=True))
    return body


def _build_gemini_body(response, model):
    candidate = {"finishReason": GEMINI_FINISH_REASONS[response.finish]}
    if response.text is not None:
        candidate["content"] = {"role": "model", "parts": [{"text": response.text}]}
    body = {"candidates": [candidate], "modelVersion": f"{model}-001"}
    if response.usage:
        body["usageMetadata"] = dict(
            zip(("promptTokenCount", "candidatesTokenCount"), response.usage, strict=True)
        )
    return body
