"""`arc`, with the real server and the real engine process around an engine that plays back scripts.

A request's `cache_salt` names a JSON file in the model's folder: a list of steps, each a list of tokens or
one of "wait", "raise", "hang", "spin", "pause" and "refuse". The request is saved beside it, for the test.
Without a script, and after its end, a request gets the letter "a" once a step. But if the folder
has a `calls.json`, a request without a script gets the reply of a small agent.
"""

import json
import re
import sys
import time
import types
from itertools import chain, repeat
from pathlib import Path

import msgspec

from arc.engine.status import CacheStatus, Counters, Status
from arc.types.request import Limits, Logprob, Output
from tests.chat.tiny_tokenizer import EOS, ids, text_of

CACHED_TOKENS = 3  # of each scripted prompt


def agent_reply(prompt, calls):
    """Calls the first known tool in the prompt; or, once there is a result, repeats it."""
    if results := re.findall("<tool_response>(.*?)</tool_response>", prompt, re.DOTALL):
        return f"<think>It came.</think>I found: {results[-1]}"
    shown = [{"name": name, "arguments": calls[name]} for name in calls if f'{{"name": "{name}"' in prompt]
    return (
        f"<think>Ask.</think>One moment.<tool_call>{json.dumps(shown[0])}</tool_call>" if shown else "Hello"
    )


class ScriptedEngine:
    def __init__(self, config):
        self.config = config
        self.limits = Limits(vocab_size=512, max_seq_len=config.max_seq_len, eos_token_ids=(EOS,))
        self.folder = Path(config.options.model_id)
        self.counters = Counters()
        self.live = {}
        self.scheduler = types.SimpleNamespace(paused=set())
        self.grammars = types.SimpleNamespace(load_tokenizer=lambda source, size: None)
        while (self.folder / "loading").exists():
            time.sleep(0.01)

    @property
    def idle(self):
        return not self.live

    def submit(self, request):
        steps = []
        if request.cache_salt:
            steps = json.loads((self.folder / request.cache_salt).read_text())
            with open(self.folder / f"{request.cache_salt}.requests", "ab") as file:
                file.write(msgspec.json.encode(request) + b"\n")
        elif (calls := self.folder / "calls.json").exists():
            reply = agent_reply(text_of(request.prompt), json.loads(calls.read_text()))
            steps = [[token] for token in (*ids(reply), EOS)]
        self.live[request.id] = request, chain(steps, repeat(ids("a"))), []

    def cancel(self, request_id):
        self.scheduler.paused.discard(request_id)
        self.counters["cancellations"] += self.live.pop(request_id, None) is not None

    def step(self):
        time.sleep(0.002)
        if self.scheduler.paused:
            return []
        outputs = []
        for request, steps, made in list(self.live.values())[: self.config.max_seqs]:
            step = next(steps)
            if step == "raise":
                raise RuntimeError("scripted fault")
            if step == "hang":
                time.sleep(600)
            if step == "pause":  # as for a grammar that takes longer than --stall-timeout
                self.scheduler.paused.add(request.id)
                return []
            if step == "spin":
                self.step = list
                return []
            if step == "refuse":
                outputs.append(Output(id=request.id, finish_reason="error", error="scripted refusal"))
            elif step != "wait":
                outputs.append(self.emit(request, step[: request.max_tokens - len(made)], made))
        for output in outputs:
            if output.finish_reason:
                del self.live[output.id]
        self.counters["steps"] += 1
        self.counters["decode_steps"] += 1
        return outputs

    def emit(self, request, tokens, made):
        made += tokens
        self.counters["generated_tokens"] += len(tokens)
        reason = "stop" if tokens[-1] == EOS else "length" if len(made) == request.max_tokens else None
        output = Output(id=request.id, tokens=tokens, finish_reason=reason)
        output.cached_tokens = min(CACHED_TOKENS, len(request.prompt) - 1) if request.cache_salt else 0
        if request.logprobs is not None:
            impossible = [(other, float("-inf")) for other in range(200, 219)]
            output.logprobs = [Logprob(t, -0.5, [(t, -0.5), *impossible][: request.logprobs]) for t in tokens]
        return output

    def status(self):
        running = min(len(self.live), self.config.max_seqs)
        sizes = dict.fromkeys(("tokens", "bytes", "bytes_per_token", "page_bytes_per_token"), 1)
        cache = CacheStatus(
            type="auto",
            paged=True,
            page_size=64,
            pages_total=64,
            pages_used=running,
            bf16_bytes_per_token=1,
            **sizes,
        )
        return Status(
            revision="scripted",
            model=self.config.options.model_id,
            dummy_weights=True,
            device="cpu",
            dtype="float32",
            max_seqs=self.config.max_seqs,
            weight_bytes_per_step=1,
            flags=list(self.config.flags.states),
            unused_flags=self.config.unused_flags,
            cache=cache,
            counters=self.counters,
            running=running,
            waiting=len(self.live) - running,
            idle=self.idle,
        )


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        from arc.cli import main
        from arc.engine import client
        from arc.server.http import writer

        client.ENGINE_COMMAND = (sys.executable, "-m", "tests.server.scripted")
        writer.KEEP_ALIVE_SECONDS = 0.3
    else:
        from arc.engine.process import main

        sys.modules["arc.engine.engine"] = types.SimpleNamespace(Engine=ScriptedEngine)
    main()
