"""A real `arc serve` process on a free loopback port, and ways to talk to it."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import anthropic
import openai

from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.frontend.frontend import Frontend, load_codec
from arc.server.protocol import Service
from tests.chat import tiny_tokenizer
from tests.server.scripted import ScriptedEngine

ROOT = Path(__file__).parents[2]
PATIENCE = 180  # seconds; generous, since it is only reached by a failure
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "eos_token_id": tiny_tokenizer.EOS,
}


def model_folder(folder, tokenizer=True):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "model.safetensors").touch()  # a server notes its files, though a scripted engine reads none
    if tokenizer:
        tiny_tokenizer.save(folder)
    return folder


def local_service(folder):
    """What a protocol is given, with no process and no engine."""
    config = resolve(EngineOptions(model_id=str(folder), device="cpu", dummy_weights=True), {})
    return Service(Frontend(config, load_codec(config), ScriptedEngine(config).limits))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def user(content):
    return [{"role": "user", "content": content}]


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.body, parse_constant=refuse)


class Server:
    def __init__(self, model, *options, logs, scripted=False, env=None, key=None, launcher=(), stderr=None):
        self.model = model
        self.key = key
        self._log = logs / f"{uuid.uuid4().hex}.log"
        module = "tests.server.scripted" if scripted else "arc"
        command = [sys.executable, *launcher, "-m", module, "serve", "--model-id", model, "--device", "cpu"]
        command += ["--port", 0, *options]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("ARC_")}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=ROOT,
                stdout=log,
                stderr=log if stderr is None else stderr,
                env={**environment, "OMP_NUM_THREADS": "1", **(env or {})},
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def ready(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"http://[\d.]+:(\d+)", self.log)

        self.port = int(eventually(announced)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=PATIENCE
        )
        self.claude = anthropic.Anthropic(
            base_url=self.url, api_key=self.key or "none", max_retries=0, timeout=PATIENCE
        )
        return self

    @property
    def log(self):
        return self._log.read_text()

    @property
    def engine_pid(self):
        pid = self.process.pid
        return int(eventually(lambda: Path(f"/proc/{pid}/task/{pid}/children").read_text()))

    def send(self, path, body=None, headers=None, method=None):
        """Sends a request without reading the answer. Closing the result hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, key if headers is None else headers)
        return connection

    def fetch(self, path, body=None, headers=None, method=None):
        connection = self.send(path, body, headers, method)
        try:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def status(self):
        return self.fetch("/v1/arc/status").json

    def metric(self, name):
        return float(re.search(rf"^{name} (.*)", self.fetch("/metrics").body.decode(), re.MULTILINE)[1])

    @property
    def children(self):
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for task in tasks for pid in task.read_text().split()]

    def wait_for(self, **fields):
        return eventually(lambda: (status := self.status()).items() >= fields.items() and status)

    def wait_idle(self):
        status = self.wait_for(idle=True, running=0, waiting=0)
        assert status["cache"]["pages_used"] == 0
        return status

    def script(self, *steps):
        """The `extra_body` that makes the scripted engine play these steps."""
        name = uuid.uuid4().hex
        (self.model / name).write_text(json.dumps(steps))
        return {"cache_salt": name}

    def received(self, script):
        """The engine requests that carried this script."""
        return list(
            map(json.loads, (self.model / f"{script['cache_salt']}.requests").read_text().splitlines())
        )

    def complete(self, prompt="x", extra=None, **fields):
        return self.client.completions.create(model="default", prompt=prompt, extra_body=extra, **fields)

    def chat(self, messages="x", extra=None, **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(
            model="default", messages=messages, extra_body=extra, **fields
        )

    def chat_both_ways(self, *args, **fields):
        """(reasoning, content, calls, finish reason), on which the stream and the whole must agree."""
        whole = self.chat(*args, **fields).choices[0]
        reasoning = content = ""
        calls, reasons = [], []
        for chunk in self.chat(*args, stream=True, **fields):
            delta = chunk.choices[0].delta
            reasoning += getattr(delta, "reasoning_content", "")
            content += delta.content or ""
            reasons += filter(None, [chunk.choices[0].finish_reason])
            for call in delta.tool_calls or ():
                assert bool(call.id) == bool(call.function.name) == (call.index == len(calls))
                calls += [[call.function.name, ""]] if call.id else []
                calls[call.index][1] += call.function.arguments
        assert (
            reasoning
            == getattr(whole.message, "reasoning_content", "")
            == getattr(whole.message, "reasoning", "")
        )
        assert content == (whole.message.content or "")
        assert calls == [
            [call.function.name, call.function.arguments] for call in whole.message.tool_calls or ()
        ]
        assert reasons == [whole.finish_reason]
        return reasoning, content, calls, whole.finish_reason
