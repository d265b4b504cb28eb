"""From a config.json to its family, its build context and its spec."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from arc.config.machine import MachineConfig
from arc.config.options import DEFAULT_MAX_LORAS, DTYPE_BYTES, DUMMY_LORA_RANK, EngineOptions
from arc.models.spec import ModelSpec, Weights
from arc.plugins.discovery import find_family
from arc.plugins.family import Family
from arc.quant import METHODS, QUANTIZE
from arc.quant.declared import READERS, declared_formats, quant_method_of
from arc.quant.rotated import EXPERT_CODES, Rotated, saved_experts
from arc.types.context import BuildContext, Fp8Activations
from arc.types.errors import ArcError, UsageError
from arc.types.ranks import ALONE, Ranks
from arc.weights.adapter import Adapter
from arc.weights.checkpoint import Checkpoint
from flags import FlagSet


def open_checkpoint(options: EngineOptions) -> Checkpoint:
    """The model that the options name, with all its adapters."""
    checkpoint = Checkpoint.open(options.model_id, options.revision, options.tokenizer, options.hf_overrides)
    adapters = [Adapter.open(name, path) for name, path in options.lora_paths.items()]
    rank = options.dummy_lora_rank or DUMMY_LORA_RANK
    adapters += [Adapter.dummy(f"dummy-{number}", rank) for number in range(options.dummy_loras or 0)]
    return replace(checkpoint, adapters=(*checkpoint.adapters, *adapters))


def count_slots(options: EngineOptions, checkpoint: Checkpoint) -> int:
    """How many adapters the device holds at once. `arc flags` asks without having opened them."""
    adapters = len(options.lora) + (options.dummy_loras or 0) + bool(checkpoint.own_adapter)
    return min(options.max_loras or DEFAULT_MAX_LORAS, adapters)


def family_of(checkpoint: Checkpoint) -> Family:
    if not isinstance(model_type := checkpoint.config.get("model_type"), str):
        raise ArcError(f"the config.json of {checkpoint.model_id} has no model_type")
    return find_family(model_type)


def expert_method(options: EngineOptions, checkpoint: Checkpoint) -> Rotated | None:
    """The format to which the experts are requantised, or were. Refuses options that it contradicts."""
    bits, code, name = options.expert_bits, options.expert_code, checkpoint.model_id
    if saved := saved_experts(checkpoint.config, name):
        for option, asked, held in (("bits", bits, saved.bits), ("code", code, saved.code)):
            if asked not in (None, held):
                raise UsageError(
                    f"--expert-{option} is {asked}, but {name} holds {saved.bits}-bit experts in the "
                    f"{saved.code} code: start from the original weights"
                )
        return saved
    if code and not bits:
        raise UsageError("--expert-code needs --expert-bits")
    return EXPERT_CODES[code or "scalar"][bits] if bits else None


def build_context(
    checkpoint: Checkpoint, flags: FlagSet, ranks: Ranks = ALONE, experts: Rotated | None = None
) -> BuildContext:
    """The context of a checkpoint under these options. Refuses a weight format that cannot be read."""
    accepted = family_of(checkpoint).quantisations
    accepted = tuple(READERS) if accepted is None else accepted
    if unread := next(_unread_formats(checkpoint, accepted), None):
        raise ArcError(
            f"{checkpoint.model_id} has quantised weights ({unread}); "
            f"supported: {', '.join([*DTYPE_BYTES, *accepted])}"
        )
    declared = declared_formats(checkpoint.config)
    experts = experts or saved_experts(checkpoint.config, checkpoint.model_id)
    return BuildContext(
        ranks=ranks,
        dense_format=declared.usual,
        stored_expert_format=declared.usual,
        rules=declared.rules,
        requantised=experts.name if experts else None,
        flags={state.name: state.effective for state in flags.states},
    )


def target_context(machine: MachineConfig, checkpoint: Checkpoint) -> BuildContext:
    """The context of the model that is served, under the options that round its weights and inputs."""
    options = machine.options
    context = build_context(checkpoint, machine.flags, machine.ranks, expert_method(options, checkpoint))
    if options.quantize and not context.dense_format:
        name = QUANTIZE[options.quantize]
        context = replace(context, dense_format=name, stored_expert_format=name, rules=())
    if options.fp8_activations == "on" or machine.has_fp8_arithmetic:
        context = replace(context, fp8_activations=options.fp8_activations)
    return context


def _unread_formats(checkpoint: Checkpoint, accepted: tuple[str, ...]) -> Iterator[str]:
    """Each sign of a weight format that the family cannot read, with the key or the file that gives it."""
    if (name := quant_method_of(checkpoint.config)) is None:
        yield from (
            f"{key} in config.json"
            for key in ("compression_config", "quantization")
            if checkpoint.config.get(key)
        )
        yield from (f"according to {name}" for name in checkpoint.quantisation_files)
    elif name not in accepted or not isinstance(checkpoint.config["quantization_config"], dict):
        yield f"quantization_config: {name}"


def describe(checkpoint: Checkpoint, flags: FlagSet) -> ModelSpec:
    """Describes the whole model, as it is stored."""
    family = family_of(checkpoint)
    spec = family.describe(checkpoint.config, build_context(checkpoint, flags))
    return spec if family.parallel else msgspec.structs.replace(spec, rank_counts=(1,))


def describe_share(machine: MachineConfig, checkpoint: Checkpoint, whole: ModelSpec) -> ModelSpec:
    """Describes what this process will hold of the model. Refuses options that do not suit it."""
    bits, name = machine.options.expert_bits, checkpoint.model_id
    _check_ranks(machine, name, whole.rank_counts)
    context = target_context(machine, checkpoint)
    try:
        spec = family_of(checkpoint).describe(checkpoint.config, context)
    except ArcError as error:  # the model as it is stored was accepted
        raise UsageError(f"--expert-bits cannot be honoured: {error}") from None
    if bits and not (spec.routing and spec.routing.expert.packing == context.requantised):
        raise UsageError(f"--expert-bits is for routed experts, and {name} has none that can be requantised")
    _check_fp8(machine, checkpoint, spec)
    notices = declared_formats(checkpoint.config).notices
    return _with_adapters(
        msgspec.structs.replace(spec, notices=(*notices, *spec.notices)), machine, checkpoint
    )


def _with_adapters(spec: ModelSpec, machine: MachineConfig, checkpoint: Checkpoint) -> ModelSpec:
    """Adds the adapters' slots to a spec, so that memory is planned for them."""
    if not checkpoint.adapters:
        return spec
    largest = max(adapter.parameters for adapter in checkpoint.adapters) // machine.ranks.count
    slots = Weights(None, held=count_slots(machine.options, checkpoint) * largest, read=0)
    notices = [notice for adapter in checkpoint.adapters for notice in adapter.notices]
    return msgspec.structs.replace(spec, weights=(*spec.weights, slots), notices=(*spec.notices, *notices))


def rounds_inputs(spec: ModelSpec, mode: Fp8Activations) -> bool:
    """Whether any of the model's projections takes FP8 inputs under this value of --fp8-activations."""
    return any(METHODS[part.packing].with_activations(mode).rounds_inputs for part in spec.weights)


def _check_fp8(machine: MachineConfig, checkpoint: Checkpoint, spec: ModelSpec) -> None:
    options, name, family = machine.options, checkpoint.model_id, family_of(checkpoint)
    bits = {METHODS[part.packing].bits for part in spec.weights if part.packing}
    if options.quantize and (family.quantisations == () or 8 not in bits):
        stored = declared_formats(checkpoint.config).usual
        why = (
            f"{name} is already quantised, as {stored}"
            if stored
            else f"{family.name} takes only 16-bit weights"
        )
        raise UsageError(f"--quantize {options.quantize} cannot be honoured: {why}")
    if options.fp8_activations == "on":
        if not rounds_inputs(spec, "on"):
            raise UsageError(
                f"--fp8-activations on needs FP8 weights, which {name} lacks: add --quantize fp8"
            )
        if machine.gpu and not machine.has_fp8_arithmetic:
            raise UsageError(
                f"--fp8-activations on needs sm_89 or newer, which the {machine.gpu.name} is not"
            )


def _check_ranks(machine: MachineConfig, name: str, dividing: tuple[int, ...]) -> None:
    count, gpus = machine.ranks.count, machine.gpu.visible if machine.gpu else None
    here = machine.launch.local_count if machine.launch else count
    if gpus and here > gpus:
        problem = f"{here} ranks here need a GPU each, and {gpus} {'is' if gpus == 1 else 'are'} visible"
    elif count not in dividing:
        problem = f"that does not divide {name}"
    else:
        return
    accepted = [n for n in dividing if machine.launch or not gpus or n <= gpus]
    raise UsageError(f"--tp is {count}, but {problem}; it accepts {', '.join(map(str, accepted))}")
