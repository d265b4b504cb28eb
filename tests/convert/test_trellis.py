"""`--expert-code trellis`: its error, its saved format, and serving it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from arc.kernels.formats.weight_layout import dequantise_reference, unrotate
from arc.quant.rotated import EXPERT_CODES
from arc.testing.harness import engine_for, prompts_of, requests_for, worst_error
from arc.types.errors import UsageError
from tests.config.support import arc
from tests.convert.support import write_mixture

BOOKS = {2: (0x3DE23027, 0x0A88DEEB, 0.02), 3: (0xDCA86633, 0xDD3F17AD, 0.0216)}


def read_as_documented(stream, scales, bits):
    """The saved format, from docs/experts.md alone."""
    first, second, unit = BOOKS[bits]
    single_bits = (stream[..., None].long() >> torch.arange(8) & 1).flatten(1)
    codes = (single_bits.unflatten(1, (-1, bits)) << torch.arange(bits)).sum(2).tolist()
    levels = torch.empty(len(codes), len(codes[0]))
    for row in (row for row in range(len(codes)) if row % 16 < 8):
        for start in (group + 4 * c for group in range(0, len(codes[0]), 128) for c in range(4)):
            places = [(r, start + 16 * j + i) for r in (row, row + 8) for j in range(8) for i in range(4)]
            ring = sum(codes[r][column] << bits * n for n, (r, column) in enumerate(places + places[:8]))
            for n, place in enumerate(places):
                a = (ring >> 4 * bits * (n // 4) & 0xFFFF) * first % 2**32
                word = (a & 0x7F7F7F7F) + ((a >> 16) * second | 0x80808080)
                levels[place] = ((word >> 8 * (n % 4)) + 128) % 256 - 128
    return unrotate(levels.unflatten(1, (-1, 128)) * unit * scales.float()[..., None])


@pytest.mark.parametrize(("bits", "most"), [(2, 0.29), (3, 0.15)])
def test_it_beats_the_scalar_code_on_gaussian_weights_and_is_stored_as_documented(bits, most):
    weight = torch.randn(128, 256, generator=torch.Generator().manual_seed(0))
    scalar, trellis = EXPERT_CODES["scalar"][bits], EXPERT_CODES["trellis"][bits]
    stored = trellis.quantise(weight)
    rounded, plain = trellis.dequantise(*stored), scalar.dequantise(*scalar.quantise(weight))
    torch.testing.assert_close(read_as_documented(*stored, bits), rounded)
    assert 2**-bits < (rounded - weight).norm() / weight.norm() <= most
    assert (plain - weight).norm() / weight.norm() > 1.15 * most


@pytest.mark.parametrize("code", EXPERT_CODES)
def test_zeros_stay_zero(code):
    method = EXPERT_CODES[code][2]
    assert not method.dequantise(*method.quantise(torch.zeros(16, 128))).any()


@pytest.mark.parametrize("bits", [3, 2])
def test_dummy_experts_keep_their_scale(tmp_path, bits):
    engine = engine_for(write_mixture(tmp_path), dummy_weights=True, expert_bits=bits, expert_code="trellis")
    matrix = engine.model.layers[0].mlp.experts.down.matrix
    assert matrix.layout == f"trellis{bits}"
    assert 0.7 < dequantise_reference(matrix, torch.float32).norm(dim=1).mean() < 1.4


def test_a_conversion_serves_what_it_saved_and_what_loading_would_round(tmp_path):
    source, saved = write_mixture(tmp_path / "source", num_hidden_layers=1, num_experts=2), tmp_path / "saved"
    assert arc("convert", saved, "-m", source, "--expert-bits", 2, "--expert-code", "trellis").exit_code == 0
    assert json.loads((saved / "config.json").read_text())["arc_experts"]["format"] == "arc-experts/2"
    reloaded, rounding = engine_for(saved), engine_for(source, expert_bits=2, expert_code="trellis")
    assert reloaded.status().expert_code == "trellis"
    assert all(map(torch.equal, rounding.model.parameters(), reloaded.model.parameters()))
    with pytest.raises(UsageError, match="trellis"):
        engine_for(saved, expert_bits=2, expert_code="scalar")

    requests = requests_for(prompts_of((5, 40)), 4)
    outputs = reloaded.generate(requests)
    assert worst_error(source, requests, outputs) > 1e-2
    twin = write_mixture(tmp_path / "twin", num_hidden_layers=1, num_experts=2)
    tensors, codes = load_file(twin / "model.safetensors"), load_file(*saved.glob("model-experts-*"))
    for name in (name.removesuffix("codes") for name in codes if name.endswith(".codes")):
        tensors[f"{name}weight"] = read_as_documented(codes[f"{name}codes"], codes[f"{name}code_scales"], 2)
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    assert worst_error(twin, requests, outputs) < 1e-3


def test_a_code_needs_bits(tmp_path):
    with pytest.raises(UsageError, match="--expert-bits"):
        engine_for(write_mixture(tmp_path), expert_code="trellis")
