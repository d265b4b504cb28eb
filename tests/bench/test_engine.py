"""The real engine, in real processes. These assert counts and never speeds."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytest import approx

from arc.bench import record

PATIENCE = 180  # seconds, reached only by a failure


@pytest.mark.flag("ARC_RAGGED_ADMISSION", "on", "off")
def test_a_ladder_shows_how_each_arm_ran(bench):
    arms = ["--arm", "off: ARC_RAGGED_ADMISSION=0", "--arm", "on: --pa-cache-type turboquant"]
    run = bench(*arms, "--batch", 16, "--max-tokens", 8, "--prompt-tokens", 72, "--cell", "closed B=2")
    assert run.status == 0, run.stdout
    assert [cell.offered_per_step for cell in run.cells] == approx([16, 16, 2] * 2, rel=0.05)
    assert [cell.running_bucket_size for cell in run.cells] == approx([16, 2, 2, 16, 16, 2])
    assert run.cells[1].engaged == ("ARC_OVERLAP",)
    assert set(run.cells[4].engaged) == {"turboquant", "ARC_RAGGED_ADMISSION", "ARC_OVERLAP"}
    assert [arm.cache.type for arm in run.record.arms] == ["auto", "turboquant"]


def test_a_batch_that_the_cache_cannot_hold_is_void(bench):
    run = bench("--cell", "B=8,2", "--pa-context-len", 1024, "--max-tokens", 8)
    assert run.status == 3 and run.cells[0].reason.startswith("offered-load")
    assert (run.cells[1].passed, run.cells[1].peak_pages, run.cells[1].peak_tokens) == (True, 6, 2 * 151)


def test_an_agent_sends_its_history_again_and_must_read_from_a_host_tier(bench):
    arms = ["--arm", "off:", "--arm", "on: --pa-host-memory-mb 16"]
    run = bench(*arms, "--cell", "agent B=4,1 prompt=256 turns=3 add=60 new=4", "--pa-context-len", 700)
    off, _, on, alone = run.cells
    assert on.label == "agent B=4 prompt=256 turns=3 add=60 new=4" and on.tokens_digest == off.tokens_digest
    assert on.counters["prompt_tokens"] == off.counters["prompt_tokens"] == 4 * (256 + 320 + 384)
    assert on.counters["prefill_tokens"] == 4 * 384 < off.counters["prefill_tokens"]
    assert run.status == 3 and alone.reason.startswith("engagement: there is a host tier")


def test_an_arm_with_adapters_spreads_its_requests_over_them(bench):
    run = bench("--arm", "base:", "--arm", "lora: --dummy-loras 2", "--cell", "B=4 prompt=20 new=8")
    base, lora = run.cells
    assert run.status == 0 and lora.tokens_digest != base.tokens_digest
    assert lora.counters["lora_tokens"] and not base.counters.get("lora_tokens")


def test_a_fill_cell_holds_nearly_all_of_the_cache(bench):
    arms = ["--arm", "auto:", "--arm", "packed: --pa-cache-type turboquant"]
    run = bench(
        *arms, "--cell", "B=4 prompt=fill new=8", "--pa-memory-mb", 1, "--pa-block-size", 32, "--max-seqs", 4
    )
    assert run.status == 0, run.stdout
    for cell, arm in zip(run.cells, run.record.arms, strict=True):
        assert arm.cache.pages_total - 2 * 4 <= cell.peak_pages <= arm.cache.pages_total
        assert arm.cache.tokens - 3 * 4 * 32 < cell.peak_tokens < arm.cache.tokens
    assert run.cells[1].peak_tokens > 3 * run.cells[0].peak_tokens


def test_http_gets_the_tokens_that_the_engine_gives_in_process(bench):
    arms = ["--arm", "local:", "--arm", "served: --transport http"]
    run = bench(*arms, "--cell", "job B=1 new=8", "--cell", "spread B=4 new=400", "--seed", 1)
    assert run.status == 0, run.stdout
    local_job, _, served_job, served = run.cells
    assert local_job.tokens_digest == served_job.tokens_digest is not None
    assert (served.offered_per_step, served.tok_per_step) == (4, 1) and served.ratio


@pytest.mark.parametrize("transport", ["in-process", "http"])
def test_an_engine_that_cannot_start_voids_its_arm(arc, model, tmp_path, transport):
    path = tmp_path / "record.json"  # the model has no weights
    run = arc(
        "-m", model, "--device", "cpu", "--cell", "B=1,2", "--transport", transport, "--json", path, path=path
    )
    assert run.status == 3 and [cell.reason.split(":")[0] for cell in run.cells] == ["engine"] * 2


@pytest.mark.parametrize(
    ("victim", "sent", "status", "reason"),
    [
        ("bench", signal.SIGTERM, 1, None),
        ("engine", signal.SIGKILL, 3, "engine: its process ended with status -9"),
        ("engine", signal.SIGSTOP, 3, "stall: a step has not returned"),
    ],
)
def test_a_signal_loses_no_finished_cell_and_leaves_no_engine(model, tmp_path, victim, sent, status, reason):
    path = tmp_path / "record.json"
    cells = ["--cell", "B=1 prompt=8 new=4", "--cell", "closed B=16 new=3000", "--patience", "8"]
    command = [sys.executable, "-m", "arc", "bench", "-m", model, "--dummy-weights", "--device", "cpu"]
    with subprocess.Popen([*command, *cells, "--json", path], stdout=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not path.exists():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            (engine,) = children(process.pid)
            os.kill(engine if victim == "engine" else process.pid, sent)
            assert "uniform B=1" in process.communicate(timeout=PATIENCE)[0]
        finally:
            process.terminate()
    first, *rest = record.load(path).cells
    assert process.returncode == status and first.passed and not Path(f"/proc/{engine}").exists()
    assert [cell.reason.startswith(reason) for cell in rest] == ([True] if reason else [])
    assert json.loads(path.read_text())["complete"] == bool(reason)


def children(parent):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == parent:
                found.append(int(stat.parent.name))
        except OSError:  # it has just ended
            pass
    return found
