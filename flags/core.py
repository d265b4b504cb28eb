"""The flags of the engine itself. A plugin declares its own through `arc_register_flags`."""

from flags.flag import Flag

TURBOQUANT_KV = Flag(
    name="ARC_TURBOQUANT_KV",
    default=False,
    help="Use TurboQuant in the eager cache (--paged-attn off). No say over the paged cache.",
    explanation=(
        "The two caches have opposite defaults. The paged cache, which Arc uses unless told otherwise, is "
        "TurboQuant by default on a GPU, and only --pa-cache-type changes that: setting this flag to 0 does "
        "not. The eager cache is unquantised by default, and this flag gives it 4-bit keys and 3-bit values."
    ),
    counter="eager_turboquant_steps",
)

RAGGED_ADMISSION = Flag(
    name="ARC_RAGGED_ADMISSION",
    default=True,
    help="Let sequences of any lengths decode in one step.",
    explanation=(
        "Off, only sequences of equal length share a step, and the lengths take turns. That is a control "
        "arm for arc bench, and no way to serve."
    ),
    counter="ragged_steps",
)

PER_SEQ_ADVANCE = Flag(
    name="ARC_PER_SEQ_ADVANCE",
    default=True,
    help="Let each sequence keep all the drafts that it accepted.",
    explanation=(
        "Off, every sequence rolls back to the smallest acceptance in its batch. That is a control arm for "
        "arc bench. Without speculation the flag has nothing to act on."
    ),
    counter="per_seq_steps",
    occasion="draft_tokens",
)
CUDA_GRAPHS = Flag(
    name="ARC_CUDA_GRAPHS",
    default=True,
    help="Replay decode steps, and steps with short prefill chunks, from CUDA graphs.",
    explanation=(
        "Off, each kernel of each step is launched from Python, and start-up captures nothing. The CPU has "
        "no graphs, so there it is always off. The counter graph_chunks shows the replayed chunks."
    ),
    counter="graph_steps",
)

OVERLAP = Flag(
    name="ARC_OVERLAP",
    default=True,
    help="Launch the next step before reading the result of this one.",
    explanation="Off, the device waits while the host reads each step's tokens and plans the next step.",
    counter="overlapped_steps",
)

CORE_FLAGS = (TURBOQUANT_KV, RAGGED_ADMISSION, PER_SEQ_ADVANCE, CUDA_GRAPHS, OVERLAP)
