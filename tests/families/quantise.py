"""Quantised checkpoints and their dequantised twins, written from the formats' definitions alone.

A packer takes a matrix, and returns its stored tensors and the matrix that they stand for.
"""

import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False}
CONFIGS = {
    "fp8": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "gptq": GPTQ,
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
}


def fp8(weight):
    rows, inputs = weight.shape
    blocks = F.pad(weight, (0, -inputs % 128, 0, -rows % 128)).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 440).bfloat16()
    codes = (blocks / scales).to(torch.float8_e4m3fn)

    def matrix(x):
        return x.flatten(2).flatten(0, 1)[:rows, :inputs]

    return {"weight": matrix(codes), "weight_scale_inv": scales[:, 0, :, 0]}, matrix(codes.float() * scales)


def fp8_tensor(weight):
    scale = weight.abs().max() / 440
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def nvfp4(weight):
    blocks, global_scale = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 440)
    scales = (blocks.abs().amax(2, keepdim=True) / (6 * global_scale)).to(torch.float8_e4m3fn)
    steps = scales.float() * global_scale
    levels = ((blocks.abs() / steps)[..., None] - E2M1).abs().argmin(-1)
    codes = (levels + 8 * (blocks < 0)).flatten(1).to(torch.uint8)
    tensors = {"weight": codes[:, 0::2] + 16 * codes[:, 1::2], "weight_scale": scales[..., 0]}
    tensors |= {"weight_scale_2": global_scale, "input_scale": torch.tensor(0.1)}
    return tensors, (E2M1[levels] * blocks.sign() * steps).flatten(1)


def int4(weight, group):
    """Codes [inputs, rows], zeros and scales [groups, rows], and their matrix. A group may be partial."""
    inputs = weight.shape[1]
    groups = F.pad(weight, (0, -inputs % group)).T.unflatten(0, (-1, group))
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    values = ((codes - zeros) * scales).flatten(0, 1)[:inputs].T
    return codes.flatten(0, 1)[:inputs], zeros[:, 0], scales[:, 0], values


def words(values, order=range(8)):
    return sum(values.long()[:, column::8] << 4 * i for i, column in enumerate(order)).int()


def awq(weight, group=128):
    codes, zeros, scales, values = int4(weight, group)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}, values


def gptq(weight, group=128, version=1):
    codes, zeros, scales, values = int4(weight, group)
    tensors = {
        "qweight": words(codes.T).T,
        "qzeros": words((zeros - int(version == 1)) % 16),
        "scales": scales,
    }
    return tensors | {"g_idx": torch.arange(len(codes), dtype=torch.int32) // group}, values


def write(source, method, packers=None, config=None):
    """Leaves the twin in `source`, and returns the folder `method` in it, with the quantised checkpoint.

    A module gets the first of `packers` whose pattern ends its name.
    """
    packers = packers or {"_proj": {"fp8": fp8, "awq": awq, "gptq": gptq, "nvfp4": nvfp4}[method]}
    twin, packed = load_file(source / "model.safetensors"), {}
    for name, weight in twin.items():
        if packer := next(
            (packers[each] for each in packers if re.search(rf"({each})\.weight$", name)), None
        ):
            tensors, twin[name] = packer(weight)
            packed |= {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}
        else:
            packed[name] = weight
    return save(source, method, packed, twin, CONFIGS[method] if config is None else config)


def save(source, name, packed, twin, quantization):
    folder = source / name
    folder.mkdir()
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization or None}))
    for path, tensors in ((folder / "model.safetensors", packed), (source / "twin.safetensors", twin)):
        save_file({key: x.contiguous() for key, x in tensors.items()}, path, {"format": "pt"})
    (source / "twin.safetensors").replace(source / "model.safetensors")
    return folder
