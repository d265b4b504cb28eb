"""Quantised checkpoints and their dequantised twins, written from the formats' definitions alone."""

import json

import torch
from safetensors.torch import load_file, save_file

CONFIGS = {
    "fp8": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
}


def fp8(weight):
    blocks = weight.view(len(weight) // 128, 128, -1, 128)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 440).bfloat16()
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": codes.view_as(weight), "weight_scale_inv": scales[:, 0, :, 0].contiguous()}
    return tensors, (codes.float() * scales).view_as(weight)


def awq(weight):
    groups = weight.T.reshape(-1, 128, len(weight))
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)

    def words(values):
        columns = values.flatten(0, 1).long()
        return (
            sum(columns[:, c::8] << 4 * i for i, c in enumerate((0, 2, 4, 6, 1, 3, 5, 7))).int().contiguous()
        )

    tensors = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales[:, 0].contiguous()}
    return tensors, ((codes - zeros) * scales).flatten(0, 1).T.contiguous()


def write(source, method):
    """Leaves the twin in `source`, and returns the folder of the quantised checkpoint."""
    twin, packed = load_file(source / "model.safetensors"), {}
    for name, weight in twin.items():
        if name.endswith("_proj.weight"):
            tensors, twin[name] = {"fp8": fp8, "awq": awq}[method](weight)
            packed |= {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}
        else:
            packed[name] = weight
    folder = source / method
    folder.mkdir()
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": CONFIGS[method]}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(packed, folder / "model.safetensors")
    save_file(twin, source / "twin.safetensors", {"format": "pt"})
    (source / "twin.safetensors").replace(source / "model.safetensors")
    return folder
