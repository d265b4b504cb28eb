"""Records what an engine's block drafter proposes, and compares that with plain torch."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor

from arc.engine.engine import Engine
from arc.testing.block_drafter import draft_logits
from arc.testing.harness import oracle


class Block(NamedTuple):
    history: list[int]  # the tokens before the anchor
    tokens: list[int]  # the anchor and the drafts
    logits: Tensor  # [drafts, vocab], from which they were drawn
    confidence: Tensor | None


def record_drafts(engine: Engine) -> list[Block]:
    """A list that gains each block that the engine drafts from now on. It must not replay graphs."""
    assert engine.runner.verifier
    drafter, tables, blocks = engine.runner.verifier.drafter, engine.runner.rows, []
    propose = drafter.propose

    def recording(rows: Tensor, depth: int) -> Tensor | None:
        with patch.object(tables, "draw", wraps=tables.draw) as draw:
            confidence = propose(rows, depth)
        logits = torch.cat([call.args[0] for call in draw.call_args_list]).unflatten(0, (depth, -1)).cpu()
        for i, (row, length) in enumerate(zip(rows.tolist(), tables.lengths[rows].tolist(), strict=True)):
            tokens = tables.tokens[row, : length + 1 + depth].tolist()
            own = None if confidence is None else confidence[i].cpu()
            blocks.append(Block(tokens[:length], tokens[length:], logits[:, i], own))
        return confidence

    drafter.propose = recording  # type: ignore[method-assign]
    return blocks


@torch.no_grad()
def tapped_states(target: Path, tokens: Sequence[int], taps: Sequence[int]) -> Tensor:
    """What transformers' layers `taps` return for these tokens, side by side."""
    model, outputs = oracle(str(target)), {}
    layers = model.get_decoder().layers

    def keep(layer: Any, inputs: Any, output: Any) -> None:
        outputs[layer] = output[0] if isinstance(output, tuple) else output

    with ExitStack() as hooks:
        for tap in taps:
            hooks.enter_context(layers[tap].register_forward_hook(keep))
        model(torch.tensor([tokens]))
    return torch.cat([outputs[layers[tap]][0] for tap in taps], 1)


@torch.no_grad()
def draft_errors(target: Path, drafter: Path, blocks: Sequence[Block], shift: int = 0) -> Iterator[float]:
    """Each block's largest gap from plain torch on transformers' states, which are `shift` positions late."""
    model, config = oracle(str(target)), json.loads((drafter / "config.json").read_text())
    borrowed = {
        "embed_tokens.weight": model.get_input_embeddings().weight,
        "lm_head.weight": model.get_output_embeddings().weight,
    }
    tensors = borrowed | load_file(drafter / "model.safetensors")
    for block in blocks:
        tapped = tapped_states(target, block.history, config["target_layer_ids"]).roll(shift, 0)
        logits, confidence = draft_logits(tensors, config, tapped, torch.tensor(block.tokens))
        gaps = (logits - block.logits).masked_fill(logits == block.logits, 0).flatten()
        if confidence is not None and block.confidence is not None:
            gaps = torch.cat([gaps, confidence - block.confidence])
        yield gaps.abs().nan_to_num(torch.inf).max().item()
