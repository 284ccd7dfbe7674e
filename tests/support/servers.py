"""OpenAI-compatible servers on loopback: two real ones, and a mock for faults and for vLLM's log-probabilities."""

import json
import os
import shutil
import signal
import string
import subprocess
import sys
import tempfile
import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from genexp.backends.server import ServerBackend
from genexp.backends.server_settings import ServerSettings
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.session import Session
from genexp.evaluation.task_setup import make_tasks
from genexp.models.tiny import tiny_tokenizer
from tests.support.jobs import free_port, wait_until
from tests.support.models import EOS, causal_model

CHATML = (
    "{% if tools %}<|tools|>{{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% if mood %}{{ mood }}: {% endif %}{% endif %}"
)
"""A small chat template with tools, and with the argument `mood`."""


def served(url, evaluator, name="tiny", seed=0, cache_id=None, **settings):
    """The whole result of one evaluator on a server, in this process."""
    backend = ServerBackend(ServerSettings(base_url=url, name=name, **settings), seed, cache_id)
    tasks = make_tasks(build_evaluators({"tested": evaluator}), backend.codec)
    return Session(tasks, backend).evaluate(step=0).results["tested"]


@contextmanager
def transformers_server(model, *options):
    """Yield the URL of `transformers serve`. The model's name there is `str(model)`."""
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--dtype", "float32", "--device", "cpu"]
    with _started([*command, *options], {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}) as url:
        yield url


@contextmanager
def llama_server(gguf_path, alias="tiny", *options, port=None):
    """Yield the URL of llama.cpp's server, which computes in float32 as far as it can."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server on the PATH")
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command = ["llama-server", "--model", gguf_path, "--alias", alias, "--offline", "--threads", "1", *exact]
    with _started([*command, *options], port=port) as url:
        yield url


@contextmanager
def _started(command, environment=None, port=None):
    port = port or free_port()
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]

    def is_up():
        assert server.poll() is None, Path(log.name).read_text(errors="replace")
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True

    with tempfile.NamedTemporaryFile("w") as log:
        options = {"stdout": log, "stderr": log, "env": os.environ | (environment or {}), "start_new_session": True}
        with subprocess.Popen(command, **options) as server:
            try:
                wait_until(is_up)
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)  # `transformers serve` keeps its model in a child process


def letter_model(seed=0):
    """A tiny random Llama that writes only letters and spaces. Servers differ in how they show broken UTF-8."""
    model = causal_model("llama", max_position_embeddings=2048)
    letters = tiny_tokenizer().encode(string.ascii_lowercase + " ")
    with torch.no_grad():
        # The first channel is constant through all layers, which makes it a bias of the logits.
        model.model.embed_tokens.weight[:, 0] = 1
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[:, 0] = -1000
        model.lm_head.weight[letters] = model.lm_head.weight[letters].roll(seed, dims=0)
        model.lm_head.weight[letters, 0] = 0
    return model


def reciting_model():
    """A tiny Llama that writes token 257, which is `write_gguf`'s first `extra_token`, and then ends."""
    model = causal_model("llama", max_position_embeddings=2048, vocab_size=258)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.zero_()
        model.model.embed_tokens.weight[:257, 0] = model.lm_head.weight[257, 0] = 10
        model.model.embed_tokens.weight[257, 1] = model.lm_head.weight[EOS, 1] = 10
    return model


def write_gguf(model, path, chat_template=CHATML, extra_tokens=()):
    """Save a Llama that has the tiny tokenizer's vocabulary for llama.cpp, in float32. Returns the path."""
    import gguf

    config, tokenizer = model.config, tiny_tokenizer()
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), *extra_tokens])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.NORMAL] * EOS + [kinds.CONTROL] + [kinds.USER_DEFINED] * len(extra_tokens))
    writer.add_token_merges(["Ā Ā"])  # llama.cpp wants some merge. This one is of two zero bytes.
    writer.add_bos_token_id(tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head against each other, and llama.cpp rotates neighbours.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def last_text(body):
    """The prompt of a request, or the content of its last message."""
    return body["prompt"] if "prompt" in body else body["messages"][-1]["content"]


def is_trial(body):
    """Whether genexp sent this to check the server, and not for a row."""
    return any(text in str(last_text(body)) for text in ("Say OK.", "lighthouse"))


@contextmanager
def mock_server(reply, trial=lambda body: "OK", models=({"id": "tiny"},), port=0):
    """Yield the server's state: its `url`, and the bodies of the rows' requests in `asked`.

    `reply` and `trial` get a request's body. They give a text, a whole choice, an HTTP status, or (status, message).
    """
    state = SimpleNamespace(asked=[], trials=[], headers=[], reply=reply, trial=trial)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": list(models)})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.headers.append(self.headers)
            (state.trials if is_trial(body) else state.asked).append(body)
            answer = state.trial(body) if is_trial(body) else state.reply(body)
            if isinstance(answer, int):
                answer = (answer, f"refused {self.headers['Authorization']}")
            if isinstance(answer, tuple):
                return self.send(answer[0], {"error": {"message": answer[1]}})
            if isinstance(answer, str):
                answer = {"text": answer} if "prompt" in body else {"message": {"content": answer}}
            self.send(200, {"model": "tiny", "choices": [{"index": 0, "finish_reason": "stop", **answer}]})

        def send(self, status, body):
            with suppress(ConnectionError):  # the client has given up
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("retry-after-ms", "1")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            state.url = f"http://127.0.0.1:{server.server_port}/v1"
            yield state
        finally:
            server.shutdown()
