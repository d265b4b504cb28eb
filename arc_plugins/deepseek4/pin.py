"""The flag that pins the compressors' rings to one width."""

from flags import CUDA_GRAPHS, Flag, FlagSet
from flags.flip import Flip

XS_PIN_WINDOW = Flag(
    name="ARC_V4_XS_PIN_WINDOW",
    default=True,
    help="Hold DeepSeek V4's compressor window at one constant width.",
    explanation=(
        "Each compressor keeps recent raw rows, to finish its group and to survive a rollback: at most 24 at "
        "ratio 4 and 144 at ratio 128. On, the buffer is allocated once at that width. Off, it holds only "
        "what the running sequences need, and is resized as tokens arrive. The results are bit-identical. "
        "Graph capture pins it whatever this flag says."
    ),
    counter="pinned_steps",
    flip=Flip(cell="uniform B=32", both_arms="ARC_CUDA_GRAPHS=0"),
)


def pin_for_graphs(flags: FlagSet) -> FlagSet:
    if flags[CUDA_GRAPHS] and not flags[XS_PIN_WINDOW]:
        reason = f"graph capture needs a constant width; {CUDA_GRAPHS.name}=0 lets it resize"
        return flags.override(XS_PIN_WINDOW, True, reason)
    return flags
