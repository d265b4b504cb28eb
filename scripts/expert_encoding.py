"""Times the rounding of one layer's experts, with and without calibration, on Gaussian weights and inputs.

python scripts/expert_encoding.py --experts 256 --hidden 4096 --width 2048
"""

import time
from collections.abc import Callable
from functools import partial

import click
import torch

from arc.cli.output import print_table
from arc.convert.layers import BATCH_WEIGHTS
from arc.kernels.moe.experts import gate_reference
from arc.quant.calibration import Traffic, round_experts
from arc.quant.rotated import EXPERT_CODES


def seconds_of(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - began


@click.command(help=__doc__)
@click.option("--experts", default=256, help="In a layer.")
@click.option("--hidden", default=4096)
@click.option("--width", default=2048, help="Of an expert.")
@click.option("--tokens", default=16384, help="Of calibration; each reaches 6 experts.")
@click.option("--bits", "all_bits", type=int, multiple=True, default=[2, 3])
@torch.inference_mode()
def main(experts: int, hidden: int, width: int, tokens: int, all_bits: list[int]) -> None:
    if not torch.cuda.is_available():
        raise click.UsageError("there is no GPU to time")
    randn, batch = partial(torch.randn, device="cuda"), max(1, BATCH_WEIGHTS // (3 * hidden * width))
    gate_up, down = randn(batch, 2 * width, hidden) / hidden**0.5, randn(batch, hidden, width) / width**0.5
    weights, chosen = randn(tokens, experts).softmax(1).topk(6)
    traffic = Traffic(randn(tokens, hidden), chosen, weights)
    gate = partial(gate_reference, limit=None, gelu=False)
    rows = []
    for bits in all_bits:
        method = EXPERT_CODES["trellis"][bits]
        method.quantise(down[0, :128])  # compiles the kernels
        plain = seconds_of(lambda: [method.quantise(each) for each in (gate_up[0], down[0])])  # noqa: B023
        calibrated = seconds_of(partial(round_experts, method, gate_up, down, range(batch), traffic, gate))
        rows.append((bits, f"{plain * experts:.1f}", f"{calibrated * experts / batch:.1f}"))
    click.echo(f"Seconds a layer, scaled up from 1 expert, and from a batch of {batch} with calibration")
    print_table([("BITS", "PLAIN", "CALIBRATED"), *rows])


if __name__ == "__main__":
    main()
