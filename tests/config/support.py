"""Model configs, a stand-in for the NVIDIA driver, and the `arc` command."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

from click.testing import CliRunner

from arc.cli import main
from arc.system import gpu

QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "torch_dtype": "bfloat16",
}
SMALL = QWEN3_8B | {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
GIB = 2**30


def model_folder(tmp_path, config=SMALL, **changes):
    folder = tmp_path / "model"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


def install_driver(monkeypatch, cards=(80,), used=0, driver_cuda=13000, torch_cuda="13.0", capability=(9, 0)):
    """`cards` are their sizes in GiB."""
    library = SimpleNamespace(
        NVMLError=type("NVMLError", (Exception,), {}),
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda card: f"Card {card}",
        nvmlDeviceGetUUID=lambda card: f"GPU-{card}abc",
        nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(
            total=cards[card] * GIB, free=(cards[card] - used) * GIB
        ),
        nvmlDeviceGetCudaComputeCapability=lambda card: capability,
        nvmlSystemGetDriverVersion=lambda: "580.1",
        nvmlSystemGetCudaDriverVersion=lambda: driver_cuda,
    )
    monkeypatch.setitem(sys.modules, "pynvml", library)
    monkeypatch.setattr(gpu, "torch_build", lambda: gpu.TorchBuild("2.13.0", torch_cuda))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return library


def arc(*arguments, **keywords):
    return CliRunner().invoke(main, [str(word) for word in arguments], catch_exceptions=False, **keywords)


def python(*arguments, env=None, **keywords):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, **keywords)
