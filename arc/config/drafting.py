"""Which drafter the options ask for, and at what depth."""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from arc.config.describe import describe
from arc.config.machine import MachineConfig
from arc.models.spec import ModelSpec
from arc.plugins.discovery import all_drafters
from arc.speculative.drafter import DraftPlan, DraftRequest
from arc.types.errors import UsageError
from arc.weights.checkpoint import Checkpoint

ADAPTIVE_DEPTH = 3  # for a drafter that makes a pass for each draft
MAX_DEPTH = 16  # well within the smallest packed page, of which a step can fill only one


@dataclass(frozen=True, kw_only=True)
class Drafting:
    drafter: str  # its name
    plan: DraftPlan
    depth: int  # the most drafts in a step
    adaptive: bool

    @property
    def rollback(self) -> int:
        return self.depth + self.plan.lookback


def choose_drafting(machine: MachineConfig, checkpoint: Checkpoint, spec: ModelSpec) -> Drafting | None:
    options = machine.options
    if not options.speculates:
        return None
    depth, adaptive = options.mtp_depth or ADAPTIVE_DEPTH, options.mtp_depth is None
    if spec.max_rollback is not None and depth > spec.max_rollback:
        raise UsageError(
            f"--mtp-depth is {depth}, but this model can roll back at most {spec.max_rollback} tokens"
        )
    if depth > MAX_DEPTH:
        raise UsageError(f"--mtp-depth is {depth}; the most is {MAX_DEPTH}")
    name = "mtp" if options.draft is None else options.draft
    describe_model = partial(describe, flags=machine.flags)
    request = DraftRequest(name, depth, checkpoint, spec, options.dummy_weights, describe_model)
    for drafter in all_drafters().values():
        if plan := drafter.plan(request):
            if plan.block and adaptive:
                depth = min(plan.block, MAX_DEPTH, spec.max_rollback or MAX_DEPTH)
            elif plan.block and depth > plan.block:
                raise UsageError(f"--mtp-depth is {depth}, but a block of {name} has {plan.block} drafts")
            return Drafting(drafter=drafter.name, plan=plan, depth=depth, adaptive=adaptive)
    raise UsageError(f"no drafter serves --draft {name}")


def with_drafter(spec: ModelSpec, drafting: Drafting | None) -> ModelSpec:
    """Adds the drafter's streams and weights to the model's spec, so that memory is planned for both."""
    if drafting is None or (own := drafting.plan.spec) is None:
        return spec
    streams = tuple(replace(stream, drafter=True) for stream in own.streams)
    weights = tuple(replace(part, read=0) for part in own.weights)
    activations = max(spec.activations, own.activations)
    return replace(
        spec, streams=spec.streams + streams, weights=spec.weights + weights, activations=activations
    )
