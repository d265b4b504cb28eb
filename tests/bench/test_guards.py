"""Each guard, provoked by an engine that has the fault."""

from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from msgspec import structs

from arc.bench.driver.guards import VERDICTS, Void
from arc.system.gpu import Gpu
from arc.types.errors import RequestError
from tests.bench.fakes import FakeEngine, FakeSession


def assert_void(run, reason, verdict="fail", index=-1):
    cell = run.cells[index]
    assert (run.status, cell.verdict) == (3, verdict)
    assert cell.reason.startswith(reason), cell.reason
    assert cell.tok_s is cell.ms_per_step is cell.ratio is None
    assert "VOID" in run.stdout and cell.reason in run.stdout


def miscounting(**amounts):
    """An engine whose every decode step adds this to its counters."""

    class Engine(FakeEngine):
        def mechanisms(self):
            self.count(**amounts)
            return super().mechanisms()

    return Engine


class LeaksPages(FakeEngine):
    def pages_used(self):
        return super().pages_used() + len(self.seen)


class Stalls(FakeEngine):
    def step(self):
        self.clock.sleep(1)
        return []


class Refuses(FakeEngine):
    def submit(self, request):
        raise RequestError("no")


class StopsEarly(FakeEngine):
    def submit(self, request):
        super().submit(structs.replace(request, max_tokens=10))


class IgnoresItsFlags(FakeEngine):
    def mechanisms(self):
        return {"ragged_steps": 1, "overlapped_steps": 1}


class NeverGetsItsFlags(FakeEngine):
    def status(self):
        states = [type(s)(**vars(s) | {"requested": None}) for s in self.config.flags.states]
        return structs.replace(super().status(), flags=states)


class CountsNothing(FakeEngine):
    def count(self, **amounts):
        pass


class FinishesAtOnce(FakeEngine):
    accepted = 15


@pytest.mark.parametrize(
    ("engine", "arm", "reason"),
    [
        (LeaksPages, "", "drain"),
        (Stalls, "", "stall"),
        (Refuses, "", "request: the engine refused"),
        (StopsEarly, "", "request: a request failed: it ended after 10 of 20"),
        (FakeEngine, "--max-seqs 15", "offered-load: only 15 of 16"),
        (miscounting(offered_sequences=-2), "", "offered-load: 14.0"),
        (miscounting(offered_sequences=2), "", "offered-load: 18.0"),
        (miscounting(prefill_tokens=5), "", "prefill-in-window"),
        (miscounting(preemptions=1), "", "prefill-in-window"),
        (miscounting(prefix_hit_tokens=16), "", "shared-prefix"),
        (miscounting(prompt_tokens=1), "", "foreign-traffic"),
        (miscounting(overlapped_steps=-1), "", "engagement: ARC_OVERLAP is on"),
        (IgnoresItsFlags, "ARC_OVERLAP=0", "engagement: ARC_OVERLAP is off"),
        (NeverGetsItsFlags, "ARC_OVERLAP=0", "engagement: the arm asked for ARC_OVERLAP"),
        (miscounting(turboquant_steps=-1), "--pa-cache-type turboquant", "engagement: turboquant is on"),
        (FakeEngine, "ARC_OVERLAP=1", "same-path"),
        (FakeEngine, "ARC_CUDA_GRAPHS=0", "same-path"),  # the CPU has none anyway
        (FakeEngine, "ARC_TURBOQUANT_KV=1", "same-path"),  # it has no say over the paged cache
        (FakeEngine, "--pa-cache-type auto --dtype float32 --max-step-tokens 512", "same-path"),
        (FakeEngine, "--temperature 0 --top-p 0.5", "same-path"),
        (type("Engine", (FakeEngine,), {"revision": "def456"}), "", "revision"),
        (CountsNothing, "", "counters"),
        (FinishesAtOnce, "", "short-window"),
    ],
)
def test_a_fault_voids_its_cell(bench, fakes, engine, arm, reason):
    fakes.kinds["faulty"] = engine
    run = bench("--cell", "B=16", "--arm", "sound:", "--arm", f"faulty: {arm}", "--patience", 2)
    assert run.cells[0].passed
    assert_void(run, reason, "cannot-answer" if reason in ("counters", "short-window") else "fail")


@pytest.mark.parametrize(
    "arm", ["", "ARC_OVERLAP=0", "--pa-cache-type turboquant", "--max-step-tokens 64", "--temperature 1"]
)
def test_a_real_difference_or_none_at_all_gets_a_ratio(bench, fakes, arm):
    run = bench("--cell", "B=16", "--arm", "control:", "--arm", f"treatment: {arm}")
    assert run.status == 0 and run.cells[1].ratio == pytest.approx(1, rel=1e-3)


def test_the_warm_up_cap_voids_a_cell_and_the_next_starts_clean(bench, fakes):
    run = bench("--cell", "B=16,2", "--warmup", 0.1)
    assert_void(run, "warm-up", index=0)
    assert (run.cells[1].passed, run.cells[1].offered_per_step) == (True, 2)


def test_a_cell_waits_for_the_leftovers_of_the_one_before(bench, fakes):
    class NeverCancels(FakeEngine):
        def cancel(self, request_id):
            pass

    fakes.kinds["default"] = NeverCancels
    run = bench("--cell", "B=16,2", "--warmup", 0.1)
    assert (run.cells[1].offered_per_step, run.cells[1].tok_s) == (2, pytest.approx(200, rel=1e-3))


def test_a_void_control_gives_no_ratio(bench, fakes):
    fakes.kinds["control"] = CountsNothing
    run = bench("--cell", "B=2", "--arm", "control:", "--arm", "treatment: ARC_OVERLAP=0")
    assert run.status == 3 and run.cells[1].passed and run.cells[1].ratio is None


def test_one_void_repeat_voids_an_isolated_cell(bench, fakes):
    class FailsLater(FakeEngine):
        def mechanisms(self):
            return {} if len(self.seen) > 2 else super().mechanisms()

    fakes.kinds["b"] = FailsLater
    assert_void(bench("--isolate", "B=2", "--arm", "a:", "--arm", "b:"), "engagement")


def test_a_dead_engine_is_replaced_only_if_it_ever_worked(bench, fakes, monkeypatch):
    def measure(self, task, heartbeat, sound=FakeSession.measure):
        if task.cell.batch > 1:
            raise Void("engine", "its process ended")
        return sound(self, task, heartbeat)

    monkeypatch.setattr(FakeSession, "measure", measure)
    run = bench("--cell", "B=1,2,3,4,5")
    assert [cell.passed for cell in run.cells] == [True, False, False, False, False]
    assert len(fakes.starts) == 2
    assert_void(run, "engine")


def test_the_docs_explain_every_reason():
    page = (Path(__file__).parents[2] / "docs/benchmarking.md").read_text()
    assert [guard for guard, verdict in VERDICTS.items() if f"| `{guard}` | `{verdict}` |" not in page] == []


@pytest.fixture
def gpu(monkeypatch, fakes):
    """A driver that lists our engines under process ids that are not theirs, as in a VM."""
    card = SimpleNamespace(others=lambda: [], ours=lambda: range(9000, 9000 + len(fakes.alive)), used=0)
    facts = {"memory_bytes": 80 << 30, "free_bytes": 80 << 30, "capability": (9, 0), "driver_cuda": (13, 0)}

    def usable_gpu(environ, index):
        return Gpu(name=card.name, uuid="GPU-0", driver="580", **facts)

    card.name = "NVIDIA H100 80GB HBM3"
    monkeypatch.setattr("arc.config.machine.usable_gpu", usable_gpu)
    monkeypatch.setattr("arc.bench.driver.watch.SETTLE_SECONDS", 0)
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetComputeRunningProcesses": lambda device: [
            SimpleNamespace(pid=pid) for pid in [*card.ours(), *card.others()]
        ],
        "nvmlDeviceGetMemoryInfo": lambda device, version: SimpleNamespace(used=card.used),
        "nvmlDeviceGetMaxClockInfo": lambda device, kind: 1500,
        "nvmlDeviceGetMemoryBusWidth": lambda device: 4096,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    return card


ON_GPU = ("--device", "cuda", "--cell", "B=1,2")


def test_a_clean_gpu_run_passes_and_has_a_share_of_the_limit(bench, gpu):
    run = bench(*ON_GPU)
    assert (run.status, run.record.gpu, run.record.foreign_processes) == (0, gpu.name, "none")
    assert run.cells[0].bandwidth_share == pytest.approx(15e9 / 0.01 / 3.11e12, rel=1e-3)
    assert {"turboquant", "ARC_CUDA_GRAPHS"} <= set(run.cells[0].engaged)
    gpu.name = "NVIDIA Other"
    assert bench(*ON_GPU).record.bandwidth.bytes_per_second == 1.536e12


def test_engines_side_by_side_are_not_foreign_to_each_other(bench, gpu):
    arguments = ("--device", "cuda", "--isolate", "B=1", "--arm", "a", "--arm", "b", "--side-by-side")
    assert "fills the GPU" in bench(*arguments).stderr
    run = bench(*arguments, "--pa-context-len", 4096)
    assert (run.status, run.record.foreign_processes) == (0, "none")


def test_a_process_that_was_there_first_voids_the_run_before_it_starts(bench, gpu, fakes):
    gpu.others = lambda: [77]
    assert_void(bench(*ON_GPU), "foreign-process")
    assert fakes.starts == []
    run = bench(*ON_GPU, "--no-gpu-check")
    assert run.status == 0 and "could not be checked" in run.record.foreign_processes


def test_a_process_that_comes_and_goes_within_a_cell_voids_the_whole_run(bench, gpu, fakes):
    gpu.others = lambda: [77] if fakes.engines and len(fakes.engines[0][1].running) == 2 else []
    run = bench(*ON_GPU, "--max-tokens", 200)
    for index in (0, 1):
        assert_void(run, "foreign-process", index=index)


def test_hidden_processes_show_by_their_memory(bench, gpu):
    gpu.ours, gpu.used = lambda: [], 20 << 30
    assert_void(bench(*ON_GPU), "foreign-process")


def unsupported():
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.mark.parametrize("listing", [list, unsupported])
def test_a_driver_that_lists_nothing_is_recorded_as_unchecked(bench, gpu, listing):
    gpu.ours = listing
    run = bench(*ON_GPU)
    assert run.status == 0 and run.record.foreign_processes.startswith("could not be checked")
    assert "could not be checked" in run.stdout
