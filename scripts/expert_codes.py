"""What each way of rounding experts costs a real mixture, in transformers on the CPU.

The first half of TEXT calibrates, and the second is scored. Inputs are left unrounded. On two cores each
trellis arm takes about two minutes a layer. It needs the test extra and a C++ compiler, and prints a file of
the format arc-figures/1.
"""

import json
import shlex
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click
import fused_search
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from arc.eval.corpus import Corpus
from arc.eval.divergence import compare
from arc.kernels.gemm.activation import silu_gate_reference
from arc.quant.calibration import Traffic, round_experts
from arc.quant.rotated import EXPERT_CODES, Rotated
from arc.system.cpu import cpu_name
from arc.system.revision import revision

WINDOW_TOKENS, SCORED_WINDOWS, CALIBRATION_WINDOWS = 1024, 6, 16


def round_plainly(method: Rotated, experts: Any) -> None:
    for matrix in (*experts.gate_up_proj, *experts.down_proj):
        matrix.copy_(method.dequantise(*method.quantise(matrix)))


def round_for_inputs(method: Rotated, experts: Any, inputs: tuple[Tensor, ...]) -> None:
    stacks = (experts.gate_up_proj, experts.down_proj)
    rounded = round_experts(method, *stacks, range(len(stacks[0])), Traffic(*inputs), silu_gate_reference)
    for stack, each in zip(stacks, rounded, strict=True):
        stack.copy_(each.matrices)


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-m", "--model-id", default="ibm-granite/granite-3.1-1b-a400m-instruct", show_default=True)
@click.option("--layer", "layers", type=int, multiple=True, help="One to round, in place of all. Repeatable.")
@click.option("--bits", type=click.Choice([3, 2]), default=2, show_default=True)
@torch.inference_mode()
def main(text: Path, model_id: str, layers: tuple[int, ...], bits: int) -> None:
    if not fused_search.install(bits):
        raise click.ClickException("the fused search finds other codes than Arc's own")
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(model_id).encode(text.read_text(), verbose=False)
    halves = (tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :])
    first, second = (Corpus(name=text.name, tokens=t, start=[], vocab_size=0, tokenizer=None) for t in halves)
    windows = second.windows(WINDOW_TOKENS, SCORED_WINDOWS)
    every = [module for path, module in model.named_modules() if path.endswith(".experts")]
    chosen = [every[layer] for layer in layers] or every
    weights = [stack for experts in chosen for stack in experts.parameters()]
    originals = [stack.clone() for stack in weights]

    def logprobs() -> Tensor:
        logits = (model(torch.tensor([w[:-1]]), logits_to_keep=WINDOW_TOKENS // 2).logits[0] for w in windows)
        return torch.stack([rows.log_softmax(-1) for rows in logits])

    reference, kls = logprobs(), []
    rows = [["Code", "Calibrated", "Weight error", "KL", "Of the first", "Top-1 %"]]
    for code, calibrated in ((code, calibrated) for code in EXPERT_CODES for calibrated in (False, True)):
        method = EXPERT_CODES[code][bits]
        if calibrated:
            with ExitStack() as hooks:
                for experts in chosen:
                    hooks.enter_context(experts.register_forward_pre_hook(partial(round_for_inputs, method)))
                model.model(torch.tensor(first.windows(WINDOW_TOKENS, CALIBRATION_WINDOWS)), use_cache=False)
        else:
            for experts in chosen:
                round_plainly(method, experts)
        divergence = compare(reference, logprobs(), windows)
        kls.append(divergence.kl.mean)
        pairs = list(zip(weights, originals, strict=True))
        error = torch.stack([(new - old).norm() / old.norm() for new, old in pairs]).mean()
        figures = [
            f"{error:.3f}",
            divergence.kl.show(4),
            f"{kls[-1] / kls[0]:.2f}",
            divergence.top1.show(1, 100),
        ]
        rows.append([code, "yes" if calibrated else "no", *figures])
        click.echo(rows[-1], err=True)
        for stack, original in pairs:
            stack.copy_(original)
    rounded = f"numbers {', '.join(map(str, layers))} of its" if layers else "all"
    method_text = (
        f"{model_id}, in transformers in float32, with the experts of {rounded} {len(every)} layers "
        f"at {bits} bits, and unrounded inputs. KL is against the unchanged model, on "
        f"{SCORED_WINDOWS * WINDOW_TOKENS // 2} tokens from the second half of {text.name}. Calibration read "
        f"{CALIBRATION_WINDOWS * WINDOW_TOKENS} tokens from its first half."
    )
    record = {
        "format": "arc-figures/1",
        "method": method_text,
        "hardware": cpu_name(),
        "revision": revision(),
    }
    command = shlex.join(["python", "scripts/expert_codes.py", *sys.argv[1:]])
    click.echo(json.dumps(record | {"command": command, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
