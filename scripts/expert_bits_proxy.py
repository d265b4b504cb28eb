"""What --expert-bits costs, by proxy: a dense model's MLPs stand in for experts that are published in MXFP4.

    python scripts/expert_bits_proxy.py MODEL TEXT [WINDOWS]

Its MLP weights are rounded to MXFP4, and from there to each of Arc's formats, with their inputs rounded as
the GPU's kernels round them. It needs the test extra.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from arc.eval.corpus import Corpus
from arc.eval.divergence import compare
from arc.kernels.gemm.rotate_inputs import rotate_inputs_reference
from arc.kernels.gemm.weight_layout import (
    E2M1,
    Matrix,
    dequantise_reference,
    interleave_codes,
    interleave_scales,
    rotation,
)
from arc.quant import METHODS
from arc.quant.mxfp4 import GROUP_SIZE as MXFP4_RUN
from arc.quant.rotated import ROTATED, requantise
from arc.system.cpu import cpu_name
from arc.system.revision import revision
from arc.types.layouts import BLOCK

WINDOW_TOKENS = 1024


def through_mxfp4(weight: Tensor) -> Tensor:
    runs, levels = weight.unflatten(1, (-1, MXFP4_RUN)), torch.tensor(E2M1[:8])
    scales = (runs.abs().amax(2, keepdim=True).clamp_min(1e-20) / levels[-1]).log2().ceil().exp2()
    nearest = levels[torch.bucketize(runs.abs() / scales, (levels[1:] + levels[:-1]) / 2)]
    return (nearest * scales * runs.sign()).flatten(1)


def in_groups(rounding: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Where the width is not whole groups, the last group overlaps the one before it."""
    whole, rest = x.shape[1] // BLOCK * BLOCK, x.shape[1] % BLOCK
    if not rest:
        return rounding(x)
    rounded = rounding(torch.cat([x[:, :whole], x[:, -BLOCK:]], 1))
    return torch.cat([rounded[:, :whole], rounded[:, -rest:]], 1)


def through_bits(bits: int, weight: Tensor) -> Tensor:
    codes, scales = requantise(weight, bits)
    return dequantise_reference(
        Matrix(interleave_codes(codes, bits), interleave_scales(scales), ROTATED[bits]), weight.dtype
    )


def through_int8(x: Tensor) -> Tensor:
    levels, steps = rotate_inputs_reference(x)
    turned = (levels * steps[:, None]).unflatten(1, (-1, BLOCK))
    return (turned @ rotation(x.device, x.dtype).T * BLOCK**-0.5).flatten(1)


@click.command(help=__doc__)
@click.argument("name", metavar="MODEL")
@click.argument("text", type=click.Path(exists=True, dir_okay=False))
@click.argument("count", type=click.IntRange(min=2), default=8, metavar="[WINDOWS]")
@torch.inference_mode()
def main(name: str, text: str, count: int) -> None:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    tokens = tokenizer.encode(Path(text).read_text(), add_special_tokens=False, verbose=False)
    corpus = Corpus(name=text, tokens=tokens, start=[], vocab_size=len(tokenizer), tokenizer=None)
    windows = corpus.windows(WINDOW_TOKENS, count)
    mlps = [m for path, m in model.named_modules() if ".mlp." in path and isinstance(m, nn.Linear)]

    def logprobs() -> Tensor:
        logits = (model(torch.tensor([w[:-1]]), logits_to_keep=WINDOW_TOKENS // 2).logits[0] for w in windows)
        return torch.stack([rows.log_softmax(-1) for rows in logits])

    def report(label: str, bits: float, before: list[Tensor], reference: Tensor) -> Tensor:
        errors = [(m.weight - old).norm() / old.norm() for m, old in zip(mlps, before, strict=True)]
        divergence = compare(reference, mine := logprobs(), windows)
        cells = [label, f"{bits:g}", f"{torch.stack(errors).square().mean().sqrt():.3f}", f"{2**-bits:.3f}"]
        cells += [
            divergence.kl.show(3),
            divergence.perplexity_change.show(1, 100, "+"),
            divergence.top1.show(1, 100),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        return mine

    print(f"{name}, {len(windows)} windows of {Path(text).name}, on {cpu_name()}, revision {revision()}\n")
    print(
        "| Rounding | Bits | Relative error | Bound | KL | Perplexity change % | Top-1 % |\n"
        + "|---" * 7
        + "|"
    )
    original, weights = logprobs(), [m.weight.clone() for m in mlps]
    for m in mlps:
        m.weight.copy_(through_mxfp4(m.weight))
    published = report("BF16 to MXFP4", 8 * METHODS["mxfp4"].bytes_per_weight(2), weights, original)
    weights = [m.weight.clone() for m in mlps]
    for m in mlps:
        m.register_forward_pre_hook(lambda _, inputs: in_groups(through_int8, inputs[0][0])[None])
    for bits, method in ROTATED.items():
        for m, weight in zip(mlps, weights, strict=True):
            m.weight.copy_(in_groups(partial(through_bits, bits), weight))
        report(f"MXFP4 to {bits} bits", 8 * method.bytes_per_weight(2), weights, published)


if __name__ == "__main__":
    main()
