"""From a config.json to its family and spec, as `--tp` and `--expert-bits` change them. No torch."""

from dataclasses import replace

import msgspec

from arc.config.machine import Setup
from arc.config.options import DTYPE_BYTES
from arc.models.spec import ModelSpec
from arc.plugins.discovery import find_family
from arc.plugins.family import Family
from arc.types.errors import ArcError, UsageError
from arc.types.packing import EXPERTS_FORMAT, EXPERTS_KEY, ROTATED, Requantised
from arc.types.ranks import ALONE, RANKS_KEY, Ranks
from arc.weights.checkpoint import Checkpoint


def tailored(checkpoint: Checkpoint, ranks: Ranks = ALONE, expert_bits: int | None = None) -> Checkpoint:
    """With the keys that tell a family what to build in this process."""
    added = {RANKS_KEY: msgspec.to_builtins(ranks)}
    if expert_bits:
        added[EXPERTS_KEY] = {"format": EXPERTS_FORMAT, "bits": expert_bits}
    return replace(checkpoint, config=checkpoint.config | added)


def saved_expert_bits(checkpoint: Checkpoint) -> int | None:
    """Of a folder that `arc convert` wrote."""
    if (saved := checkpoint.config.get(EXPERTS_KEY)) is None:
        return None
    if (found := saved.get("format") if isinstance(saved, dict) else saved) != EXPERTS_FORMAT:
        raise ArcError(
            f"the experts of {checkpoint.model_id} have the format {found!r}; "
            f"this Arc reads {EXPERTS_FORMAT!r}"
        )
    try:
        return msgspec.convert(saved, Requantised).bits
    except msgspec.ValidationError as error:
        raise ArcError(
            f"the config.json of {checkpoint.model_id} has a damaged {EXPERTS_KEY}: {error}"
        ) from None


def describe(checkpoint: Checkpoint) -> tuple[Family, ModelSpec]:
    """The whole model, as it is stored."""
    config = checkpoint.config
    if not isinstance(model_type := config.get("model_type"), str):
        raise ArcError(f"the config.json of {checkpoint.model_id} has no model_type")
    family = find_family(model_type)
    if quantization := config.get("quantization_config"):
        method = (
            quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else quantization
        )
        if method not in family.quantisations or not isinstance(quantization, dict):
            raise ArcError(
                f"{checkpoint.model_id} has quantised weights (quantization_config: {method}); "
                f"supported: {', '.join([*DTYPE_BYTES, *family.quantisations])}"
            )
    spec = family.describe(tailored(checkpoint, expert_bits=saved_expert_bits(checkpoint)).config)
    return family, spec if family.parallel else msgspec.structs.replace(spec, rank_counts=(1,))


def describe_share(setup: Setup, checkpoint: Checkpoint, family: Family, whole: ModelSpec) -> ModelSpec:
    """What this process will hold of the model. Refuses options that do not suit it."""
    bits, name = setup.options.expert_bits, checkpoint.model_id
    _check_ranks(setup, name, whole.rank_counts)
    if bits and (saved := saved_expert_bits(checkpoint)) not in (None, bits):
        raise UsageError(
            f"--expert-bits is {bits}, but {name} holds {saved}-bit experts: start from the original weights"
        )
    try:
        spec = family.describe(tailored(checkpoint, setup.ranks, bits).config)
    except ArcError as error:  # the model as it is stored was accepted
        raise UsageError(f"--expert-bits cannot be honoured: {error}") from None
    if bits and not (spec.routing and spec.routing.expert.packing == ROTATED[bits]):
        raise UsageError(f"--expert-bits is for routed experts, and {name} has none that can be requantised")
    return spec


def _check_ranks(setup: Setup, name: str, dividing: tuple[int, ...]) -> None:
    count, gpus = setup.ranks.count, setup.gpu.visible if setup.gpu else None
    here = setup.launch.local_count if setup.launch else count
    if gpus and here > gpus:
        problem = f"{here} ranks here need a GPU each, and {gpus} {'is' if gpus == 1 else 'are'} visible"
    elif count not in dividing:
        problem = f"that does not divide {name}"
    else:
        return
    accepted = [n for n in dividing if setup.launch or n <= (gpus or n)]
    raise UsageError(f"--tp is {count}, but {problem}; it accepts {', '.join(map(str, accepted))}")
