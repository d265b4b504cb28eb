"""A dense MLP at Qwen3-8B's shapes, and routed experts at DeepSeek-V4-Flash's, in each weight format."""

import pytest
import torch

from arc.layers.experts import Experts
from arc.layers.linear import GatedMLP
from arc.models.causal_lm import Loadable
from arc.models.loading import load_dummy, on_meta_device
from arc.types.context import BuildContext

LAYERS = 4


class Layers(Loadable, torch.nn.ModuleList):
    pass


def dummy_layers(build, weight_format, device):
    context = BuildContext(dense_format=weight_format, stored_expert_format=weight_format)
    with on_meta_device("bfloat16"), context.active():
        layers = Layers(build() for _ in range(LAYERS))
    load_dummy(layers.requires_grad_(False), 0, device)
    return layers


@pytest.mark.benchmark(group="MLP")
@pytest.mark.parametrize("weight_format", [None, "fp8", "awq", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 32, 128])
def test_mlp(time_layers, device, tokens, weight_format):
    layers = dummy_layers(
        lambda: GatedMLP(
            4096,
            12288,
        ),
        weight_format,
        device,
    )
    x = torch.randn(tokens, 4096, dtype=torch.bfloat16, device=device)
    time_layers(lambda layer: layers[layer](x), LAYERS)


@pytest.mark.benchmark(group="experts")
@pytest.mark.parametrize("weight_format", ["mxfp4", "rotated3", "rotated2", "trellis3", "trellis2"])
@pytest.mark.parametrize("tokens", [1, 8, 32, 128, 8192])
def test_experts(time_layers, device, tokens, weight_format):
    layers = dummy_layers(lambda: Experts(256, 4096, 2048, 10.0), weight_format, device)
    x = torch.randn(tokens, 4096, dtype=torch.bfloat16, device=device)
    weights, chosen = torch.rand(tokens, 256, device=device).topk(6)
    time_layers(lambda layer: layers[layer](x, chosen, weights), LAYERS)
