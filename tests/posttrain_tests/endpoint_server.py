"""An OpenAI-compatible loopback server, which scores with a tiny model and replies as vLLM does."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from pathlib import Path

from posttrain.nn import attention, devices, models  # isort: skip  (it keeps JAX off the network)

import equinox as eqx
import jax
import numpy as np
from tokenizers import Tokenizer

_PADDED_TO = 128


@eqx.filter_jit
def _logprobs(model, tokens):
    positions, causal = np.arange(len(tokens))[None], np.tri(len(tokens), dtype=bool)[None]
    hidden, _ = model(tokens[None], attention.explicit(positions, positions, causal, model.architecture))
    return jax.nn.log_softmax(model.logits(hidden[0]))


class Server(ThreadingHTTPServer):
    """`answer` turns messages into the reply of a chat. `requests` lists what it was sent.

    Each of `faults` takes one request: it is a status to refuse with, or a function that alters the reply.
    With `adds_bos`, the tokenizer adds its special tokens to a prompt, which is vLLM's default.
    """

    request_queue_size = 64

    def __init__(self, folder=None, answer=None, key=None, adds_bos=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.key, self.adds_bos, self.requests, self.faults = answer, key, adds_bos, [], []
        self.lock = threading.Lock()
        if folder:
            self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
            with devices.use_mesh():
                self.model = models.load(Path(folder), "float32")

    def logprobs(self, tokens):
        """The log-probs of whatever follows each token, [tokens, vocabulary]."""
        with self.lock, devices.use_mesh():
            padded = np.pad(tokens, (0, -len(tokens) % _PADDED_TO))
            return np.asarray(_logprobs(self.model, padded))[: len(tokens)]

    def complete(self, request):
        assert (request["echo"], request["max_tokens"]) == (True, 1)
        prompt = self.tokenizer.encode(request["prompt"], add_special_tokens=self.adds_bos).ids
        every = self.logprobs(prompt)
        ids = [*prompt, int(every[-1].argmax())]
        tokens = [self.tokenizer.decode([each], skip_special_tokens=False) for each in ids]
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [None, *every[np.arange(len(prompt)), ids[1:]].tolist()],
            "text_offset": [0, *accumulate(map(len, tokens[:-1]))],
        }
        return _reply({"text": request["prompt"] + tokens[-1], "logprobs": logprobs}, len(prompt), 1)

    def chat(self, request):
        message = {"role": "assistant", "content": self.answer(request["messages"])}
        return _reply({"message": message}, 100, 10)

    def handle_error(self, request, client_address):
        """Say nothing of a client that has given up."""


def _reply(choice, prompt_tokens, completion_tokens):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"choices": [{"index": 0, **choice}], "usage": usage}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, given = self.server, self.headers["Authorization"]
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            fault = server.faults.pop(0) if server.faults else None
        route = {"/v1/completions": server.complete, "/v1/chat/completions": server.chat}.get(self.path)
        if server.key and given != f"Bearer {server.key}":
            self._send(401, {"error": {"message": f"Incorrect key: {given}"}})
        elif isinstance(fault, int) or not route:
            self._send(fault or 404, {"error": {"message": "Not now"}})
        else:
            self._send(200, fault(route(request)) if fault else route(request))

    def _send(self, status, reply):
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve(*arguments, **options):
    with Server(*arguments, **options) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
