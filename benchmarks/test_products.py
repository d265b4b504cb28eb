"""A dense MLP at Qwen3-8B's shapes, and routed experts at DeepSeek-V4-Flash's, in each weight format."""

import pytest
import torch

from arc.layers.experts import Experts
from arc.layers.linear import GatedMLP, Linear
from arc.quant.method import FORMS
from arc.weights.load import fill_dummy

LAYERS = 4


def dummy_layers(build, device):
    with torch.device("meta"):
        layers = torch.nn.ModuleList(build() for _ in range(LAYERS))
    for module in layers.modules():
        if isinstance(module, Linear) and not module.packing:
            module.bfloat16()
    fill_dummy(layers.to_empty(device=device).requires_grad_(False).state_dict(), 0)
    for module in layers.modules():
        if isinstance(module, Linear) and module.packing:
            FORMS[module.packing].finish_dummy(module.weight, module.scales, module.inputs**-0.5)
    return layers


@pytest.mark.benchmark(group="MLP")
@pytest.mark.parametrize("packing", [None, "fp8", "awq"])
@pytest.mark.parametrize("tokens", [1, 32, 128])
def test_mlp(time_layers, device, tokens, packing):
    layers = dummy_layers(lambda: GatedMLP(4096, 12288, packing=packing), device)
    x = torch.randn(tokens, 4096, dtype=torch.bfloat16, device=device)
    time_layers(lambda layer: layers[layer](x), LAYERS)


@pytest.mark.benchmark(group="experts")
@pytest.mark.parametrize("packing", ["mxfp4", "rotated3", "rotated2"])
@pytest.mark.parametrize("tokens", [1, 8, 32, 128, 8192])
def test_experts(time_layers, device, tokens, packing):
    layers = dummy_layers(lambda: Experts(256, 4096, 2048, 10.0, packing), device)
    x = torch.randn(tokens, 4096, dtype=torch.bfloat16, device=device)
    weights, chosen = torch.rand(tokens, 256, device=device).topk(6)
    time_layers(lambda layer: layers[layer](x, chosen, weights), LAYERS)
