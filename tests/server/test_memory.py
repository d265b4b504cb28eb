"""Clients cannot make the server hold more than its budget, and the small ones are served meanwhile."""

import gzip
import json
import random
import socket
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors, trainers

from arc.chat.tokenizer import Tokenizer
from arc.engine.process import Submit
from arc.frontend import slices
from arc.server.http.memory import RequestMemory
from arc.server.protocol import ApiError
from arc.system.messages import decode, encode
from arc.types.errors import ContextLimitError
from arc.types.request import Request, Sampling
from tests.chat.tiny_tokenizer import TOKENIZER, ids
from tests.server.harness import PATIENCE, ROOT, Server, eventually, model_folder, user

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SMALL = {"prompt": "x", "max_tokens": 1}
CLAIMED = "arc:request_memory_bytes"
MIB = 1 << 20


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("tight"))
    with Server(folder, "--request-memory-mb", 64, logs=folder, scripted=True) as server:
        yield server.ready()


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def test_claims_never_exceed_the_budget_and_leave_room_for_a_smaller_one():
    memory, granted = RequestMemory(64), 0
    with ExitStack() as claims:
        with pytest.raises(ApiError, match="try again") as refusal:
            while True:
                claims.enter_context(memory.claim()).add(4 * MIB)
                granted += 1
        assert refusal.value.status == 429 and 4 * MIB * granted <= memory.used <= memory.total
        claims.enter_context(memory.claim()).add(MIB)
    assert memory.used == 0


def test_unfinished_uploads_are_bounded_and_keep_nobody_out(tight):
    before = peak_mib(tight)
    uploads = [tight.send(TEXT, b" " * MIB, {"Content-Length": str(2 * MIB)}) for _ in range(80)]
    eventually(lambda: tight.log.count("status=429") >= 78)
    assert tight.fetch(TEXT, SMALL).status == 200 and peak_mib(tight) - before < 64
    assert "Traceback" not in tight.log and "Unhandled" not in tight.log
    for upload in uploads:
        upload.close()
    eventually(lambda: tight.metric(CLAIMED) == 0)


@pytest.mark.parametrize(
    "path, body",
    [
        (TEXT, {"prompt": "x" * 2 * MIB}),
        (TEXT, {"prompt": [5] * 30000, "echo": True, "logprobs": 20}),
        (TEXT, {"prompt": [5] * 30000, "echo": True, "n": 128}),
        (CHAT, {"messages": user("x"), "n": 16, "logprobs": True, "top_logprobs": 20}),
    ],
    ids=["body", "scores", "echoes", "logprobs"],
)
def test_a_request_that_can_never_fit_is_told_so(tight, path, body):
    answer = tight.fetch(path, body)
    assert (answer.status, answer.json["error"]["code"]) == (400, "request_too_large")
    tight.wait_idle()
    assert tight.metric(CLAIMED) == 0


def test_a_stream_that_is_read_holds_only_what_is_unsent(tight):
    body = {"messages": user("x"), "max_tokens": 4000, "logprobs": True, "top_logprobs": 20}
    body |= tight.script(*[ids("a" * 10)] * 400)
    assert tight.fetch(CHAT, body).status == 400
    assert b'"finish_reason":"length"' in tight.fetch(CHAT, body | {"stream": True}).body


def test_idle_sockets_give_way_to_newer_ones(tight):
    with ExitStack() as stack:
        address = ("127.0.0.1", tight.port)
        stream = stack.enter_context(tight.complete(max_tokens=30000, stream=True))
        sockets = [stack.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(16)]
        for each in sockets:
            each.sendall(b"GET / HTTP/1.1\r\n" + b"Padding: %b\r\n" % (b"x" * 8000) * 64)
        sockets[0].settimeout(30)  # less than --client-timeout
        with suppress(ConnectionResetError):
            assert sockets[0].recv(1) == b""
        assert tight.fetch(TEXT, SMALL).status == 200
        assert all(next(stream) for _ in range(100))


def test_compressed_bodies_are_read(scripted):
    data = json.dumps(SMALL).encode()
    for encoding, body, status in [
        ("gzip", gzip.compress(data), 200),
        ("GZIP", gzip.compress(data[:5]) + gzip.compress(data[5:]), 200),
        ("deflate", zlib.compress(data), 200),
        ("deflate", zlib.compress(data)[2:-4], 200),
        ("gzip", gzip.compress(data)[:-9], 400),
        ("gzip", data, 400),
        ("deflate", b"", 400),
    ]:
        assert scripted.fetch(TEXT, body, {"Content-Encoding": encoding}).status == status


def test_a_body_is_inflated_only_to_the_limit_and_only_with_the_key(launch):
    server = launch("--api-key", "k", key="k").ready()
    bomb, headers = gzip.compress(b" " * 16 * MIB) * 64, {"Content-Encoding": "gzip"}

    def cpu_ticks(headers, status):
        stat = Path(f"/proc/{server.process.pid}/stat")
        before = sum(map(int, stat.read_text().split()[13:15]))
        assert server.fetch(TEXT, bomb, headers).status == status
        assert server.fetch("/health").status == 200
        return sum(map(int, stat.read_text().split()[13:15])) - before

    before = peak_mib(server)
    assert cpu_ticks(headers, 401) < cpu_ticks(headers | {"Authorization": "Bearer k"}, 413)
    assert peak_mib(server) - before < 128


def test_tokenising_takes_little_memory(launch):
    server = launch().ready()
    before = peak_mib(server)
    for prompt in ("word " * 600_000, "x" * 3_000_000):
        assert server.fetch(TEXT, {"prompt": prompt}).json["error"]["code"] == "context_length_exceeded"
    assert server.fetch("/tokenize", {"prompt": "x" * 3_000_000}).status == 400
    assert server.fetch("/tokenize", {"prompt": "word " * 200_000}).json["count"] == 1_000_001
    assert peak_mib(server) - before < 100


def trained(kind, text):
    """A tokenizer with real merges, which under SentencePiece's scheme also cross words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<s>", "</s>", "<unk>"], show_progress=False
    )
    backend.train_from_iterator(text.split("\n\n"), trainer)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return Tokenizer(backend.to_str(), 600, [1])


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_slices_give_the_tokens_of_the_whole_text(kind, monkeypatch):
    prose, rng = (ROOT / "arc/eval/default_text.txt").read_text(), random.Random(0)
    tokenizer = trained(kind, prose)
    oddities = ["<s>", "</s>", "e\u0301", "雪", "it's", " " * 300, "\n\n", "1" * 700, "the" * 200]
    text = "".join(word + rng.choice([" "] * 100 + oddities) for word in prose.split(" "))
    monkeypatch.setattr(slices, "SLICE", 100)
    assert len(list(slices._cuts(tokenizer, text))) > 50
    for special in (False, True):
        assert slices.encode(tokenizer, text, special) == tokenizer.encode(text, add_special_tokens=special)


def test_a_long_word_is_refused_only_past_the_limit():
    tokenizer, word = Tokenizer(TOKENIZER.to_str(), 512, [2]), "x" * 140_000
    assert len(slices.encode(tokenizer, word, False, limit=140_001)) == 140_000
    with pytest.raises(ContextLimitError):
        slices.encode(tokenizer, word, False, limit=1000)


def test_choices_share_their_large_fields_on_the_way_to_the_engine():
    bias, stops, grammar = dict.fromkeys(range(1000), 1.0), tuple(range(256)), "g" * 10_000
    requests = [
        Request(
            id=f"{prompt[0]}-{seed}",
            prompt=prompt,
            max_tokens=1,
            grammar=grammar,
            stop_token_ids=stops,
            sampling=Sampling(seed=seed, logit_bias=bias),
        )
        for prompt in ([300] * 30000, [301] * 30000)
        for seed in range(128)
    ]
    message = encode(Submit.pack(requests))
    arrived = decode(message, Submit).unpack()
    assert arrived == requests and len(message) < 3 * len(encode(requests[0]))
    assert len({id(each.prompt) for each in arrived}) == 2
    assert len({(id(each.grammar), id(each.sampling.logit_bias)) for each in arrived}) == 1
