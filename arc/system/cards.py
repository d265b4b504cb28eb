"""The cards that are commonly rented, for `arc doctor --gpu`."""

from arc.system.gpu import Gpu

# Each card's name, its memory in MiB as nvidia-smi usually gives it, and its compute capability.
CARDS = {
    "a10g": ("A10G", 23028, (8, 6)),
    "a40": ("A40", 46068, (8, 6)),
    "a100-40gb": ("A100 40GB", 40960, (8, 0)),
    "a100": ("A100 80GB", 81920, (8, 0)),
    "l4": ("L4", 23034, (8, 9)),
    "l40s": ("L40S", 46068, (8, 9)),
    "h100": ("H100 80GB", 81559, (9, 0)),
    "h100-nvl": ("H100 NVL", 95830, (9, 0)),
    "gh200": ("GH200", 97871, (9, 0)),
    "h200": ("H200", 143771, (9, 0)),
    "b200": ("B200", 183359, (10, 0)),
    "rtx-3090": ("RTX 3090", 24576, (8, 6)),
    "rtx-4090": ("RTX 4090", 24564, (8, 9)),
    "rtx-5090": ("RTX 5090", 32607, (12, 0)),
    "rtx-a6000": ("RTX A6000", 49140, (8, 6)),
    "rtx-pro-6000": ("RTX PRO 6000", 97887, (12, 0)),
}


def imagined_gpu(card: str, count: int) -> Gpu:
    """One of `count` idle cards of this kind, on a machine that has no driver yet."""
    name, mebibytes, capability = CARDS[card]
    return Gpu(
        name=f"NVIDIA {name}",
        uuid="",
        memory_bytes=mebibytes * 2**20,
        free_bytes=mebibytes * 2**20,
        capability=capability,
        driver="",
        driver_cuda=(0, 0),
        visible=count,
    )
