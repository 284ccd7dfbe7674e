"""A server for the faults of `evaluate --serve`. It starts at once, and answers with a hash of its model's weights.

    python stand_in_server.py MODEL PORT NOTES [FAULT] [--api-key KEY]

The files `hang` and `refuse` beside NOTES are faults that a test can end without changing the command.
It appends a line of JSON to the file NOTES when it starts, and for each row that it is asked.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

model, port, notes, *options = sys.argv[1:]
key = options[options.index("--api-key") + 1] if "--api-key" in options else None
weights = hashlib.sha256(Path(model, "model.safetensors").read_bytes()).hexdigest()[:8]
rows_answered = []


def note(**values):
    with open(notes, "a") as stream:
        stream.write(json.dumps(values) + "\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": "always-the-same", "root": model}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if request["model"] != "always-the-same" or (key and self.headers["Authorization"] != f"Bearer {key}"):
            self.send(404, {"error": {"message": "no such model for this key"}})
            return
        if len(rows_answered) >= 3 and "breaks" in options:
            print("The engine is dead", flush=True)
            self.send(500, {"error": {"message": "no engine"}})
            return
        if "Date:" in str(request.get("prompt")):
            if len(rows_answered) >= 3 and "dies" in options:
                print("CUDA out of memory", flush=True)
                os._exit(3)
            if len(rows_answered) >= 5 and Path(notes).with_name("refuse").exists():
                self.send(400, {"error": {"message": "too long"}})
                return
            if len(rows_answered) >= 3 and Path(notes).with_name("hang").exists():
                note(hangs=True)
                time.sleep(600)
            rows_answered.append(request["prompt"])
            note(asked=request["prompt"])
        choice = {"index": 0, "text": weights, "message": {"content": weights}, "finish_reason": "stop"}
        self.send(200, {"choices": [choice]})

    def send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


if "stubborn" in options:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
# One worker stays in the server's process group, and one leaves it.
workers = [subprocess.Popen(["sleep", "600"], start_new_session=leaves).pid for leaves in (False, True)]
variables = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "RANK")}
note(pids=[os.getpid(), *workers], options=options, weights=weights, variables=variables)
print(f"Options: {options}")
if "crashes" in options:
    sys.exit("No such architecture")
if "silent" in options:
    time.sleep(600)
ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever(0.05)
