"""Runs a model on calibration text with one layer's experts in memory at a time.

All the text goes through in one step, so each layer meets it once. There its experts are rounded, and run as
rounded, so that the next layer is fitted to the inputs that it will really get. No family needs to know.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch
from msgspec import structs
from torch import Tensor

from arc.config.resolve import EngineConfig, resolve_model
from arc.convert.layers import Layer, Rounder
from arc.engine.engine import Engine
from arc.kernels.moe.experts import Term
from arc.layers.experts import Experts
from arc.models.causal_lm import CausalLM
from arc.models.loading import Stored, plan_loads
from arc.quant.calibration import Traffic
from arc.types.errors import ArcError
from arc.types.request import Request
from arc.weights.load import load_weights
from arc.weights.shard import read_headers
from flags import CUDA_GRAPHS


def calibrate(
    config: EngineConfig,
    model: CausalLM,
    others: Stored,
    layers: Sequence[Layer],
    rounder: Rounder,
    windows: Sequence[list[int]],
) -> None:
    """Saves each layer that the text reaches. `model` is on the meta device; `others` are no experts'."""
    matrices = [(layer.experts.gate_up, layer.experts.down) for layer in layers]
    for layer in layers:
        layer.experts.gate_up = layer.experts.down = None  # type: ignore[assignment]
        layer.experts.forward = _skip  # type: ignore[method-assign, assignment]  # while start-up warms up
    load_weights(others, plan_loads(model.to_empty(device=config.device), config.checkpoint.model_id, others))
    with closing(Engine(_for_one_step(config, windows), model)) as engine:
        for layer, (gate_up, down) in zip(layers, matrices, strict=True):
            layer.experts.gate_up, layer.experts.down = gate_up, down
            run = partial(_round_and_run, model, layer, rounder, sum(map(len, windows)))
            layer.experts.forward = run  # type: ignore[method-assign]
        engine.generate(Request(id=str(i), prompt=window, max_tokens=1) for i, window in enumerate(windows))


def _for_one_step(config: EngineConfig, windows: Sequence[list[int]]) -> EngineConfig:
    longest = max(map(len, windows)) + 1
    options = structs.replace(
        config.options,
        max_seqs=len(windows),
        max_seq_len=longest,
        max_step_tokens=len(windows) * longest,
        pa_context_len=len(windows) * (longest + 2 * config.page_size),
        pa_cache_type="auto",
        prefix_cache_n=0,
    )
    flags = config.flags.override(CUDA_GRAPHS, False, "calibration")
    return resolve_model(replace(config, options=options, flags=flags), config.checkpoint)


def _skip(x: Tensor, chosen: Tensor, weights: Tensor, plus: Term = None) -> Tensor:
    return torch.zeros_like(x)


def _round_and_run(
    model: CausalLM, layer: Layer, rounder: Rounder, tokens: int,
    x: Tensor, chosen: Tensor, weights: Tensor, plus: Term = None,
) -> Tensor:  # fmt: skip
    traffic = Traffic(x[:tokens], chosen[:tokens], weights[:tokens])  # the rest is padding
    if not traffic.x.isfinite().all():
        raise ArcError(f"the inputs of {layer.path} are not finite, so it cannot be calibrated")
    rounder.save(layer, traffic)
    experts, saved = layer.experts.to_empty(device=x.device), read_headers([layer.file])
    parts = Layer.of(model, layer.path, experts, layer.file).parts
    load_weights(saved, [load for part in parts for load in part.loads(part.method, saved)])
    y = Experts.forward(experts, x, chosen, weights, plus)
    experts.to_empty(device="meta")
    return y
