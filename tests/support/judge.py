"""A loopback server that speaks OpenAI's protocol."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple


class Raw(NamedTuple):
    """A response's whole body."""

    body: bytes
    seconds_per_byte: float = 0


@contextmanager
def mock_judge(reply, trial="OK", models=200):
    """`reply` gets the last message, and gives the judge's text, an HTTP status or a `Raw` body."""
    state = SimpleNamespace(asked=[], trial=trial)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(models, {"data": [{"id": "judge"}]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = request["messages"][-1]["content"]
            if text != "Say OK.":
                state.asked.append(request | {"key": self.headers["Authorization"]})
            answer = state.trial if text == "Say OK." else reply(text)
            if isinstance(answer, int):
                self.send(answer, {"error": {"message": f"refused {self.headers['Authorization']}"}})
            elif isinstance(answer, Raw):
                self.send(200, answer)
            else:
                self.send(200, {"choices": [{"message": {"role": "assistant", "content": answer}}]})

        def send(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            body, pause = body if isinstance(body, Raw) else Raw(json.dumps(body).encode())
            with suppress(ConnectionError):  # the client has given up
                for piece in map(bytes, zip(body)) if pause else [body]:
                    self.wfile.write(piece)
                    time.sleep(pause)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            state.url = f"http://127.0.0.1:{server.server_port}/v1"
            yield state
        finally:
            server.shutdown()
