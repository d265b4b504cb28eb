"""A whole run, checked before any engine is started."""

from dataclasses import dataclass, field

import structlog
from msgspec import structs

from arc.bench.arms import Arm
from arc.bench.cells import Arrival, Cell, Measurement, arrivals
from arc.config.resolve import EngineConfig, resolve
from arc.system.gpu import Gpu
from arc.types.errors import UsageError


@dataclass(kw_only=True)
class Plan:
    arms: list[Arm]  # the first is the control
    ladder: dict[str, list[Cell]]  # by arm
    isolate: list[Cell]
    isolate_unresolved: bool
    repeats: int
    side_by_side: bool
    trace: list[Arrival]
    warmup: float
    patience: float
    flip: str | None  # the flag whose experiment this is
    gpu_check: bool
    api_key: str | None
    command: str
    configs: dict[str, EngineConfig] = field(default_factory=dict)  # by arm; one with --url has none

    @property
    def gpu(self) -> Gpu | None:
        return next((config.gpu for config in self.configs.values() if config.gpu), None)

    def cells_of(self, arm: Arm) -> list[Cell]:
        return list(dict.fromkeys([*self.ladder.get(arm.name, []), *self.isolate]))

    def task(self, arm: Arm, cell: Cell, repeat: int = 0) -> Measurement:
        adapters = config.checkpoint.adapters if (config := self.configs.get(arm.name)) else ()
        return Measurement(
            arm=arm.name,
            cell=cell,
            repeat=repeat,
            trace=self.trace,
            sampling=arm.sampling,
            adapters=tuple(adapter.name for adapter in adapters),
            warmup=self.warmup,
            patience=self.patience,
            to_the_end=self.flip is not None,
        )

    def prepare(self) -> None:
        """Resolves every arm, so that a mistake in the last costs no time on the first."""
        names = [arm.name for arm in self.arms]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"two arms are named {twice}")
        if self.isolate_unresolved and len(self.arms) == 1:
            raise UsageError("one arm has no ratio to resolve: give --isolate a cell, or add an --arm")
        for arm in self.arms:
            arm.check()
        self.arms = [arm if arm.client.url else self._resolved(arm) for arm in self.arms]

    def _resolved(self, arm: Arm) -> Arm:
        try:
            config = resolve(arm.options, arm.environ)
        except UsageError as error:
            raise UsageError(f"arm {arm.name}: {error}") from None
        # Over all arms, so that the default is the same in each.
        cells = [cell for each in self.arms for cell in self.cells_of(each)]
        largest = max((cell.batch for cell in cells if cell.mode in ("decode", "closed")), default=0)
        if arm.options.max_seqs is None and largest > config.max_seqs:
            structlog.get_logger().info("--max-seqs is raised to the largest batch", arm=arm.name, to=largest)
            options = structs.replace(arm.options, max_seqs=largest)
            return self._resolved(structs.replace(arm, options=options))
        for cell in self.cells_of(arm):
            longest = max(each.prompt_tokens + each.max_tokens for each in arrivals(cell, self.trace))
            if longest > config.max_seq_len:
                raise UsageError(
                    f"arm {arm.name}: {cell.label} has a sequence of {longest} tokens, "
                    f"and the context limit is {config.max_seq_len}"
                )
        if self.side_by_side and config.gpu and not (arm.options.pa_context_len or arm.options.pa_memory_mb):
            raise UsageError(
                "--side-by-side needs --pa-context-len or --pa-memory-mb: "
                "otherwise the first engine's cache fills the GPU"
            )
        self.configs[arm.name] = config
        return arm
