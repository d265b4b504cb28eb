"""Damaged traces, request files and result files are read, or refused in one of Arc's own errors."""

import json
import math
import os
import random
import re
from contextlib import suppress

from arc.bench.cells import trace_cells
from arc.bench.trace import read_trace
from arc.cli.batch.entries import read_entries
from arc.cli.batch.results import ResultFile, result_line
from arc.types.errors import UsageError
from tests.released.support import DATA

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1500))
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
TRACES = [
    HEADER + "2024-03-31 23:59:59.25,120,7\n2024-04-01T02:00:01+02:00,2500,30\n",
    HEADER + '0,120,7\n1.5e0,"2,500",3.0\n',
]
PIECES = [
    *(each.encode() for each in '",;:\\\n\r\0\ufeff\u2028²٣[]{}-.e'),
    *(b"null", b"true", b"[]", b"{}", b'""', b"NaN", b"1e999", b"-1", b"0", b"\\ud800", b"\xff", b"\xff\xfe"),
    *(b"9" * 400, b"9" * 5000, b"[" * 5000, b" " * 5000, b", " * 2000, b"1:" * 2000),
]


def damaged(samples):
    """Yields the samples with some of their words replaced, added to, dropped or repeated, or cut short."""
    rng = random.Random(0)
    for _ in range(ROUNDS):
        words = re.findall(rb'"\w*"|\w+|\W', rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            at, piece = rng.randrange(len(words)), rng.choice(PIECES)
            words[at] = rng.choice([piece, piece, words[at] + piece, b"", rng.choice(words)])
        yield b"".join(words[: rng.choice([None] * 9 + [rng.randrange(len(words))])])


def test_traces(tmp_path):
    path, read = tmp_path / "trace.csv", 0
    for content in damaged([trace.encode() for trace in TRACES]):
        path.write_bytes(content)
        with suppress(UsageError):
            trace = read_trace(path)
            assert all(math.isfinite(row.seconds) and row.seconds >= 0 for row in trace), content
            assert trace_cells(trace, "1")[0].batch == len(trace)
            read += 1
    assert 0 < read < ROUNDS


def test_request_files(tmp_path):
    path, kinds = tmp_path / "requests.jsonl", set()
    for content in damaged([(DATA / "requests.jsonl").read_bytes()]):
        path.write_bytes(content)
        with suppress(UsageError):
            for entry in read_entries(path):
                result = json.loads(result_line(entry, entry.problem or {"id": ""}, {}).encode())
                kinds.add(result["error"] is None)
    assert kinds == {True, False}


def test_result_files(tmp_path):
    entries, origin = read_entries(DATA / "requests.jsonl"), {"weights": "w"}
    today = "".join(result_line(entry, {"id": "x", "model": "m"}, origin) + "\n" for entry in entries)
    path, outcomes = tmp_path / "results.jsonl", set()
    for content in damaged([(DATA / "results.jsonl").read_bytes(), today.encode()]):
        path.write_bytes(content)
        try:
            with ResultFile(path) as file:
                done = file.resume(entries, "experts-3", lambda: origin)
        except UsageError:
            assert path.read_bytes() == content
            outcomes.add("refused")
        else:
            kept = [json.loads(line)["custom_id"] for line in path.read_bytes().split(b"\n")[:-1]]
            assert all(entry.custom_id in kept for entry in done)
            outcomes.add("resumed")
    assert outcomes == {"refused", "resumed"}
