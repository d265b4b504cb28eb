"""Carrying out a plan: which engine runs when, and the record so far."""

import time
from collections.abc import Callable
from datetime import datetime, timezone

import structlog
from msgspec import structs

from arc.bench import flip, hardware
from arc.bench.arms import FILTERS, Arm
from arc.bench.cells import Cell
from arc.bench.driver.guards import Void
from arc.bench.driver.measure import empty_result
from arc.bench.driver.ratios import against_control, merge_repeats
from arc.bench.driver.sessions import Session, open_session
from arc.bench.driver.watch import GpuWatch
from arc.bench.plan import Plan
from arc.bench.record import ArmRecord, Bandwidth, Record, Result
from arc.config.resolve import EngineConfig
from arc.engine.status import Status
from arc.system.cpu import cpu_name
from arc.system.progress import progress_bar
from arc.system.revision import revision

log = structlog.get_logger()


class Run:
    """Carries out a plan. `record()` is valid at any moment, and `on_change` gets it after each cell."""

    def __init__(self, plan: Plan, on_change: Callable[[Record], None] = lambda record: None) -> None:
        self.plan, self.on_change = plan, on_change
        self.results: dict[tuple[str, Cell], Result] = {}
        self.arms: dict[str, ArmRecord] = {}
        self.sessions: dict[str, Session] = {}
        self.proven: set[str] = set()  # arms whose present engine has passed a cell
        self.broken: dict[str, Void] = {}  # arms that are not worth another start
        self.watch = GpuWatch(self._engines_on_gpu)
        self.bandwidth: Bandwidth | None = None
        self.complete = False

    def execute(self) -> None:
        if any(arm.client.url for arm in self.plan.arms):
            self.watch.unchecked = "the server at --url is not the benchmark's own"
        elif self.plan.gpu is None:
            self.watch.unchecked = "other work on the CPU is not watched"
        elif not self.plan.gpu_check:
            self.watch.unchecked = "--no-gpu-check was given"
        else:
            self.watch.start(self.plan.gpu)
        try:
            self._ladder()
            for cell, arms in self._to_isolate().items():
                self._isolate(cell, arms)
            self.complete = True
        finally:
            for name in list(self.sessions):
                self._close(name)
            self.watch.close()
        if outcome := self.record().flip:
            log.info("flip condition", flag=outcome.flag, passed=outcome.passed, reason=outcome.reason)

    def _ladder(self) -> None:
        total = sum(map(len, self.plan.ladder.values()))
        with progress_bar("ladder", total) as advance:
            for arm in self.plan.arms:
                for cell in self.plan.ladder.get(arm.name, []):
                    self._keep(self._measure(arm, cell, repeat=0))
                    self.on_change(self.record())
                    advance(1)
                self._close(arm.name)

    def _to_isolate(self) -> dict[Cell, list[Arm]]:
        cells = dict.fromkeys(self.plan.isolate, self.plan.arms)
        if self.plan.isolate_unresolved:
            results = self.record().cells
            for cell in (result.cell for result in results if result.unresolved):
                # Every arm that has a ratio, since the control's figure is about to be replaced.
                names = {result.arm for result in results if result.cell == cell and result.passed}
                cells.setdefault(cell, [arm for arm in self.plan.arms if arm.name in names])
        return cells

    def _isolate(self, cell: Cell, arms: list[Arm]) -> None:
        """Repeats one cell in the order ABBA, which cancels a steady drift and saves engine starts."""
        repeats: dict[str, list[Result]] = {arm.name: [] for arm in arms}
        with progress_bar(f"isolating {cell.label}", self.plan.repeats * len(arms)) as advance:
            for repeat in range(1, self.plan.repeats + 1):
                for arm in arms if repeat % 2 else reversed(arms):
                    if all(result.passed for result in repeats[arm.name]):
                        if not self.plan.side_by_side:
                            for name in self.sessions.keys() - {arm.name}:
                                self._close(name)
                        repeats[arm.name].append(self._measure(arm, cell, repeat))
                    advance(1)
                for each in repeats.values():
                    self._keep(merge_repeats(each))
                self.on_change(self.record())
        for arm in arms:
            self._close(arm.name)

    def _keep(self, result: Result) -> None:
        """Stores a result under the cell as it ran, in which `prompt=fill` has become a length."""
        self.results[result.arm, result.cell] = result

    def _measure(self, arm: Arm, cell: Cell, repeat: int) -> Result:
        task = self.plan.task(arm, cell, repeat)
        if arm.name in self.broken:
            return self.broken[arm.name].applied_to(empty_result(task))
        try:
            session = self.sessions.get(arm.name) or self._start(arm)
            cell = cell.sized_for(self.arms[arm.name].cache)
            task = self.plan.task(arm, cell, repeat)
            result = session.measure(task, heartbeat=self.watch.check)
            self.watch.check()
        except Void as void:
            # An engine that worked until this cell gets a successor. One that never did would fail again.
            if arm.name not in self.proven:
                self.broken[arm.name] = void
            self._close(arm.name)
            result = void.applied_to(empty_result(task))
        if result.passed:
            self.proven.add(arm.name)
            tok_s = round(result.tok_s or 0, 2)
            ms_per_step = result.ms_per_step and round(result.ms_per_step, 2)
            log.info("measured", arm=arm.name, cell=cell.label, tok_s=tok_s, ms_per_step=ms_per_step)
        else:
            log.warning("VOID", arm=arm.name, cell=cell.label, reason=result.reason)
        return result

    def _start(self, arm: Arm) -> Session:
        self.watch.before_start()
        log.info("starting", arm=arm.name, declared=arm.declared, transport=arm.transport)
        began = time.monotonic()
        session = self.sessions[arm.name] = open_session(arm, self.plan)
        status = session.start()
        seconds = None if arm.client.url else time.monotonic() - began
        self.watch.after_start()
        same_as_control = arm is not self.plan.arms[0] and arm.declares_the_same_as(self.plan.arms[0])
        if isinstance(status, str):
            self.arms[arm.name] = _foreign_arm(arm, status, same_as_control)
            return session
        if config := self.plan.configs.get(arm.name):
            _check_request_arrived(config, status)
        described = ArmRecord(
            name=arm.name,
            declared=arm.declared,
            same_as_control=same_as_control,
            revision=status.revision,
            model=status.model,
            device=status.device,
            dummy_weights=status.dummy_weights,
            simulated_acceptance=status.simulated_acceptance,
            startup_seconds=seconds,
            cache=status.cache,
            flags={state.name: state.effective for state in status.flags},
            settings=_settings(arm, status, config),
        )
        first = self.arms.setdefault(arm.name, described)
        if status.revision != first.revision:
            raise Void("revision", f"this arm ran {first.revision}, and then {status.revision}")
        self.bandwidth = self.bandwidth or hardware.bandwidth_limit(status.device, self.plan.gpu)
        return session

    def _close(self, name: str) -> None:
        self.proven.discard(name)
        if session := self.sessions.pop(name, None):
            session.close()

    def _engines_on_gpu(self) -> int:
        return sum(bool(config.gpu) for name, config in self.plan.configs.items() if name in self.sessions)

    def record(self) -> Record:
        control = self.plan.arms[0]
        order = [arm.name for arm in self.plan.arms]
        results = sorted(self.results.values(), key=lambda result: order.index(result.arm))
        if self.watch.foreign:
            results = [Void("foreign-process", self.watch.foreign).applied_to(each) for each in results]
        results = [self._with_share(each) for each in against_control(results, self.arms, control.name)]
        described = [arm for arm in self.arms.values() if not arm.foreign] or list(self.arms.values())
        first = next(iter(described), None)
        gpus = [arm.device for arm in described if arm.device != "cpu"]
        planned_gpu = self.plan.gpu.name if self.plan.gpu else None
        return Record(
            model=first.model if first else control.options.model_id,
            gpu=gpus[0] if gpus else planned_gpu,
            revision=first.revision if first else revision(),
            command=self.plan.command,
            date=datetime.now(timezone.utc).date().isoformat(),
            cpu=cpu_name(),
            dummy_weights=any(arm.dummy_weights for arm in self.arms.values()),
            complete=self.complete,
            foreign_processes=self.watch.finding,
            bandwidth=self.bandwidth,
            control=control.name,
            flip=flip.outcome(self.plan.flip, results) if self.plan.flip and self.complete else None,
            arms=list(self.arms.values()),
            cells=results,
        )

    def _with_share(self, result: Result) -> Result:
        """Adds the share of the GPU's memory bandwidth that a step used."""
        if not (self.bandwidth and result.bytes_per_step and result.ms_per_step):
            return result
        if self.arms[result.arm].device == "cpu":
            return result
        rate = result.bytes_per_step / (result.ms_per_step / 1000)
        return structs.replace(result, bandwidth_share=rate / self.bandwidth.bytes_per_second)


def _foreign_arm(arm: Arm, model: str, same_as_control: bool) -> ArmRecord:
    sampling = {name: str(getattr(arm.sampling, name)) for name in ("temperature", *FILTERS)}
    return ArmRecord(
        name=arm.name,
        declared=arm.declared,
        same_as_control=same_as_control,
        revision="unknown",
        model=model,
        device="unknown hardware",
        dummy_weights=False,
        startup_seconds=None,
        cache=None,
        flags={},
        settings={"url": str(arm.client.url), "transport": "http-clients", **sampling},
    )


def _settings(arm: Arm, status: Status, config: EngineConfig | None) -> dict[str, str]:
    """An arm's effective settings. What its engine reports wins: `--dtype auto` may be no change at all."""
    settings = structs.asdict(arm.options) | {"file_flags": None, "lora": " ".join(arm.options.lora) or None}
    if config:
        settings["max_loras"] = config.max_loras or None
        for name in ("max_seq_len", "max_step_tokens", "max_mixed_tokens"):
            settings[name] = getattr(config, name)
    for name in (
        "dummy_weights",
        "device",
        "dtype",
        "max_seqs",
        "tp",
        "expert_bits",
        "expert_code",
        "quantize",
    ):
        settings[name] = getattr(status, name)
    settings |= {
        "model_id": status.model,
        "fp8_activations": "on" if status.fp8_activations else "off",
        "pa_cache_type": status.cache.type,
        "prefix_cache_n": config.prefix_cache if config else None,
        "paged_attn": status.cache.paged,
        "pa_block_size": status.cache.page_size,
        "pa_host_memory_mb": arm.options.pa_host_memory_mb or None,
        "transport": arm.transport,
        "url": arm.client.url,
    }
    settings |= {name: getattr(arm.sampling, name) for name in ("temperature", *FILTERS)}
    settings |= {state.name: state.effective for state in status.flags if state.type != "bool"}
    return {name: str(value) for name, value in settings.items() if value is not None}


def _check_request_arrived(config: EngineConfig, status: Status) -> None:
    """Checks that the engine says it runs what the arm asked for, since counters are judged by its word."""
    asked = {state.name: state.requested for state in config.flags.states} | {"cache": config.cache_type.name}
    got = {state.name: state.requested for state in status.flags} | {"cache": status.cache.type}
    for name, value in asked.items():
        if got.get(name) != value:
            raise Void("engagement", f"the arm asked for {name}={value}, and its engine has {got.get(name)}")
