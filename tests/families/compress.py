"""Checkpoints that the compressed-tensors package packs and describes, and the twins that it dequantises.

`python -m tests.families.compress MODEL SCHEME FOLDER` rounds a real model to nearest, with no calibration.
"""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from arc.weights.checkpoint import Checkpoint
from tests.families.quantise import save

FLOAT8 = {"num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
FLOAT4 |= {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
BY_TOKEN = FLOAT8 | {"strategy": "token", "dynamic": True}


def int4(group_size, symmetric=True):
    return {"weights": {"num_bits": 4, "strategy": "group", "group_size": group_size, "symmetric": symmetric}}


SCHEMES = {
    "fp8-channel": {"weights": FLOAT8 | {"strategy": "channel"}, "input_activations": BY_TOKEN},
    "fp8-channel-w8a16": {"weights": FLOAT8 | {"strategy": "channel"}},
    "fp8-tensor": {"weights": FLOAT8, "input_activations": FLOAT8},
    "fp8-block": {
        "weights": FLOAT8 | {"strategy": "block", "block_structure": [128, 128]},
        "input_activations": FLOAT8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    },
    "pack-quantized": int4(128),
    "pack-quantized-g32": int4(32),
    "pack-quantized-asym-g64": int4(64, symmetric=False),
    "nvfp4-pack-quantized": {"weights": FLOAT4, "input_activations": FLOAT4 | {"dynamic": "local"}},
}


def linears_of(tensors):
    """A tree of modules with a `Linear` for each projection, experts too, as llm-compressor arranges them."""
    model = nn.Module()
    for name, weight in tensors.items():
        if weight.dim() == 2 and "embed" not in name:
            *parents, last, _ = name.split(".")
            parent = model
            for each in parents:
                if not hasattr(parent, each):
                    parent.add_module(each, nn.Module())
                parent = getattr(parent, each)
            parent.add_module(last, linear := nn.Linear(1, 1, bias=False))
            linear.out_features, linear.in_features = weight.shape
            linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
    return model


def calibrate(module):
    """Sets the scales from the weights' extremes, and returns the weights as they will be rounded."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, arguments = module.weight, module.quantization_scheme.weights
    bands, groups = torch.atleast_2d(module.weight_scale).shape
    rows, inputs = arguments.block_structure or (len(weight) // bands, weight.shape[1] // groups)
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % inputs, 0, -len(weight) % rows))
    blocks = padded.view(bands, rows, groups, inputs)
    global_scale = getattr(module, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))
    for name, parameter in module.named_parameters():
        if name.startswith("input") and name.endswith("scale"):
            parameter.fill_(0.1)
    return fake_quantize(weight, module.weight_scale, module.weight_zero_point, arguments, global_scale)


@torch.no_grad()
def write(source, targets, ignore=("lm_head", "re:.*mlp.gate$")):
    """Gives each scheme its `targets`. Leaves the twin in `source`, and returns the checkpoint's folder."""
    library = pytest.importorskip("compressed_tensors")
    twin = load_file(source / "model.safetensors")
    model = linears_of(twin)
    packed = {name: x for name, x in twin.items() if name not in model.state_dict()}
    groups = {name: SCHEMES[name] | {"targets": patterns} for name, patterns in targets.items()}
    config = library.quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    library.quantization.apply_quantization_config(model, config, show_progress=False)
    for name, module in model.named_modules():
        if hasattr(module, "quantization_scheme"):
            twin[f"{name}.weight"] = calibrate(module)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder = save(source, "compressed", packed | model.state_dict(), twin, None)
    compressor.update_config(folder)
    return folder


if __name__ == "__main__":
    model_id, scheme, target = sys.argv[1:]
    checkpoint, scratch = Checkpoint.open(model_id), Path(f"{target}.twin")
    scratch.mkdir()
    for path in (*checkpoint.weight_files(), checkpoint.file("config.json")):
        shutil.copyfile(path, scratch / path.name)
    write(scratch, {scheme: ["Linear"]}).rename(target)
    shutil.rmtree(scratch)
    for path in filter(None, (*checkpoint.tokenizer_files(), checkpoint.file("generation_config.json"))):
        shutil.copyfile(path, Path(target, path.name))
