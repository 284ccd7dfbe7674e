"""A loopback server that speaks OpenAI's protocol."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def mock_judge(reply, trial="OK"):
    """`reply` gets the last message, and gives the judge's text or an HTTP status."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": "judge"}]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = request["messages"][-1]["content"]
            if text != "Say OK.":
                asked.append(request | {"key": self.headers["Authorization"]})
            answer = trial if text == "Say OK." else reply(text)
            if isinstance(answer, int):
                self.send(answer, {"error": {"message": f"refused {self.headers['Authorization']}"}})
            else:
                self.send(200, {"choices": [{"message": {"role": "assistant", "content": answer}}]})

        def send(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", asked=asked)
        finally:
            server.shutdown()
