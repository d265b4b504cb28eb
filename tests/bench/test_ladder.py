"""What a clean run reports. The fake engine's step takes 10 ms, so every figure has a known value."""

import json

import pytest
from pytest import approx

from arc.bench import record
from arc.bench.driver.ratios import interval
from tests.bench.fakes import FakeEngine

OFF, ON = ("--arm", "off: ARC_RAGGED_ADMISSION=0"), ("--arm", "on:")


def stepping_in(seconds):
    return type("Engine", (FakeEngine,), {"step_seconds": seconds})


def test_the_default_ladder_times_only_decoding(bench, fakes):
    run = bench()
    assert run.status == 0
    assert [(cell.regime, cell.batch) for cell in run.cells] == [
        (regime, batch) for regime in ("uniform", "spread") for batch in (1, 8, 32, 128)
    ]
    for cell in run.cells:
        assert cell.tok_s == approx(100 * cell.batch, rel=1e-3)
        assert (cell.ms_per_step, cell.itl_ms.p99) == approx((10, 10), rel=1e-3)
        assert (cell.tok_per_step, cell.offered_per_step) == (1, cell.batch)
        assert cell.prefill_tok_s == approx(10_000, rel=1e-3)
    assert fakes.starts == ["default"]
    assert "dummy weights" in run.stdout
    assert run.stdout.split()[2:5] == ["tok/s", "tok/step", "ms/step"]


def test_the_record_has_the_public_fields(bench, fakes):
    stored = json.loads(bench("--cell", "B=8", "--api-key", "hunter2").path.read_text())
    assert {"format", "model", "gpu", "revision", "command", "cells"} <= stored.keys()
    assert stored["command"].endswith("--max-tokens 20 --cell B=8")  # with neither the key nor the file
    (cell,) = stored["cells"]
    public = "arm regime batch prompt_tokens verdict reason tok_s ms_per_step tok_per_step offered_per_step"
    assert set(public.split()) <= cell.keys()
    assert (cell["peak_tokens"], cell["peak_pages"]) == (8 * (144 + 19), 8 * 11)
    assert cell["ttft_ms"]["p50"] == approx(4.5 * 14.4, rel=1e-3)
    assert stored["arms"][0]["cache"]["tokens"] == 65536 and stored["arms"][0]["startup_seconds"] > 0


def test_json_on_stdout_is_all_that_is_there(bench, fakes):
    assert json.loads(bench("--cell", "B=1", "--json", "-").stdout)["format"] == record.FORMAT


def test_prompts_are_distinct_and_the_same_in_every_arm(bench, fakes):
    bench(
        *OFF, *ON, "--cell", "spread B=8,9 prompt=288", "--isolate", "spread B=8 prompt=288", "--repeats", 2
    )
    off, on = (
        [request for name, engine in fakes.engines if name == arm for request in engine.seen]
        for arm in ("off", "on")
    )
    assert [request.prompt for request in off] == [request.prompt for request in on]
    assert len({tuple(request.prompt[:4]) for request in on}) == len(on) == 8 + 9 + 2 * 8
    assert [len(request.prompt) for request in on[:8]] == [288, 48, 640, 128, 520, 80, 400, 192]
    assert all(request.ignore_eos and request.cohort for request in on)


def test_buckets_that_take_turns_are_priced_by_wall_time(bench, fakes):
    run = bench(*OFF, *ON, "--batch", 16)
    off_uniform, off_spread, on_uniform, on_spread = run.cells
    assert (off_spread.running_bucket_size, off_spread.buckets_per_step) == (2, 8)
    assert (off_spread.ms_per_step, off_spread.tok_s) == approx((10, 200), rel=1e-3)
    assert (on_spread.ratio, on_spread.unresolved) == (approx(8, rel=1e-3), False)
    assert (on_uniform.ratio, on_uniform.unresolved) == (approx(1, rel=1e-3), True)
    assert off_uniform.ratio is None and "1.00x unresolved" in run.stdout


@pytest.mark.parametrize("seconds", [0.005, 0.00905, 0.0095])
def test_swapping_the_arms_inverts_the_ratio(bench, fakes, seconds):
    fakes.kinds["on"] = stepping_in(seconds)
    forward, backward = (bench(*arms, "--cell", "B=4").cells[1] for arms in (OFF + ON, ON + OFF))
    assert forward.ratio == approx(0.01 / seconds, rel=1e-3)
    assert forward.ratio * backward.ratio == approx(1, rel=1e-4)
    assert forward.unresolved == backward.unresolved == (seconds == 0.0095)


def test_speculation_shows_in_tokens_per_step(bench, fakes):
    fakes.kinds["default"] = type("Engine", (FakeEngine,), {"accepted": 2})
    (cell,) = bench("--cell", "B=4 new=40").cells
    assert (cell.tok_per_step, cell.acceptance) == (3, 0.5)
    assert (cell.tok_s, cell.ms_per_step) == approx((1200, 10), rel=1e-3)


def test_an_arm_can_have_its_own_cells_and_sampling(bench, fakes):
    run = bench("--cell", "B=1,2", "--arm", "greedy", "--arm", "nucleus: --top-p=0.9 --cell 'B=2'")
    assert [(cell.arm, cell.batch) for cell in run.cells] == [("greedy", 1), ("greedy", 2), ("nucleus", 2)]
    sampling = fakes.engines[1][1].seen[0].sampling
    assert (run.status, sampling.temperature, sampling.top_p) == (0, 1, 0.9)


def test_isolating_measures_only_unresolved_cells_again(bench, fakes):
    run = bench(*OFF, *ON, "--batch", 8, "--isolate")
    assert fakes.measured[4:] == ["off", "on", "on", "off", "off", "on", "on", "off"]
    assert fakes.starts[2:] == ["off", "on", "off", "on", "off"]
    uniform, spread = run.cells[2:]
    assert len(uniform.repeats_tok_s) == 4 and not uniform.unresolved
    assert uniform.interval == approx((1, 1), rel=1e-3)
    assert spread.interval is None


def test_side_by_side_starts_each_engine_once(bench, fakes):
    run = bench(*ON, "--arm", "again:", *OFF, "--isolate", "B=4", "--repeats", 3, "--side-by-side")
    assert fakes.starts == ["on", "again", "off"] and len(fakes.measured) == 9 and not fakes.alive
    assert run.status == 0 and "again is an A/A run of on" in run.stdout
    assert [cell.interval is not None for cell in run.cells] == [False, True, True]


def test_the_interval_is_students_on_paired_log_ratios():
    # Log ratios of 0, 0.1 and 0.2: their mean is 0.1 and its standard error 0.1 / sqrt(3).
    low, high = interval((50, 110.517, 244.281), (50, 100, 200))
    assert (low, high) == approx((0.8621, 1.4168), rel=1e-3)


def test_a_closed_loop_includes_prefill(bench, fakes):
    (cell,) = bench("--mode", "closed", "--cell", "B=4").cells
    round_seconds = 4 * 0.0144 + 19 * 0.01
    assert (cell.tok_s, cell.requests_per_s) == approx((80 / round_seconds, 4 / round_seconds), rel=1e-3)


def test_a_job_is_timed_from_end_to_end(bench, fakes):
    (cell,) = bench("--cell", "job B=6", "--max-seqs", 3).cells
    assert cell.tok_s == approx(120 / (6 * 0.0144 + 2 * 19 * 0.01), rel=1e-3)


def test_a_trace_keeps_its_arrival_times(bench, fakes, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,100,11\n2,100,11\n4,300,11\n9,1,1\n")
    slow, fast = bench("--trace", trace, "--trace-rows", ":3", "--speed", "1,4").cells
    assert (slow.seconds, fast.seconds) == approx((4.13, 1.13), abs=2e-3)
    assert slow.ttft_ms.p50 == approx(10, abs=1) and slow.ms_per_step == approx(10, rel=1e-2)
    assert fast.tok_s == approx(33 / fast.seconds)


def test_an_interrupted_run_keeps_its_finished_cells(bench, fakes, tmp_path):
    on_disk = []

    class Interrupted(FakeEngine):
        def step(self):
            if len(self.running) == 3:
                on_disk.extend(record.load(tmp_path / "record-0.json").cells)
                raise KeyboardInterrupt
            return super().step()

    fakes.kinds["default"] = Interrupted
    run = bench("--cell", "B=1,2,3")
    assert [cell.batch for cell in on_disk] == [cell.batch for cell in run.cells] == [1, 2]
    assert run.status == 1 and not run.record.complete and not fakes.alive
    assert "interrupted" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch", "1,x"], "--batch takes whole numbers"),
        (["--regime", "ragged"], "--regime takes"),
        (["--cell", "spread"], "names no batch size"),
        (["--cell", "B=1 long"], "has 'long'"),
        (["--max-tokens", "2"], "at least 4"),
        (["--cell", "B=1 prompt=4090"], "context limit is 4096"),
        (["--arm", "ARC_OVERLAP=0"], "an arm is spelled"),
        (["--arm", "a: ARC_OVERLAY=0"], "did you mean ARC_OVERLAP="),
        (["--arm", "a: ARC_OVERLAP=maybe"], "it accepts"),
        (["--arm", "a: --max-seqs"], "needs a value"),
        (["--arm", "a: --max-seqs many"], "max_seqs"),
        (["--arm", "a:", "--arm", "b: --pa-cache-type int4"], "arm b: --pa-cache-type"),
        (["--arm", "a:", "--arm", "a: ARC_OVERLAP=0"], "two arms are named a"),
        (["--top-p", "1.5"], "top_p must be"),
        (["--url", "http://127.0.0.1:1"], "is running already"),
        (["--speed", "2"], "--speed needs --trace"),
        (["--side-by-side"], "needs --flip or --isolate"),
        (["--isolate"], "no ratio to resolve"),
        (["--cell", "spread B=2 prompt=fill"], "needs the uniform regime"),
        (["--flip", "ARC_OVERLAP"], "has no flip condition"),
        (["--svg", "/no/such/folder/plot.svg"], "cannot write"),
    ],
)
def test_a_mistake_is_refused_before_any_engine_starts(bench, fakes, arguments, message):
    run = bench(*arguments)
    assert (run.status, fakes.starts) == (2, [])
    assert message in run.stderr
