"""Logprobs in a file, so that two sets of weights can be compared that never share a machine."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from arc.config.resolve import EngineConfig
from arc.system.revision import revision
from arc.system.textfile import replacing
from arc.types.errors import ArcError, UsageError
from arc.weights.save import save_tensors

FORMAT = "arc-logprobs/1"


def save_logprobs(path: Path, logprobs: Tensor, windows: Sequence[list[int]], config: EngineConfig) -> None:
    notes = ["dummy weights", config.dtype] if config.options.dummy_weights else [config.dtype]
    if config.expert_bits:
        notes.append(f"{config.expert_bits}-bit {config.expert_code} experts")
    if config.quantize:
        notes.append(f"rounded to {config.quantize}")
    if config.fp8_activations:
        notes.append("FP8 activations")
    source = f"{config.options.model_id} ({', '.join(notes)}), at revision {revision()}"
    with replacing(path) as draft:
        tensors = {"windows": torch.tensor(windows, dtype=torch.int32), "logprobs": logprobs}
        save_tensors(draft, tensors, {"format": FORMAT, "source": source})


def load_logprobs(path: Path, windows: Sequence[list[int]], vocab_size: int) -> tuple[Tensor, str]:
    """Opens saved logprobs, which stay on the disk. Also returns the model and revision that gave them."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if (found := metadata.get("format")) != FORMAT:
                raise ArcError(f"{path} has the format {found!r}; this Arc reads logprobs of {FORMAT!r}")
            saved, logprobs = file.get_tensor("windows"), file.get_tensor("logprobs")
    except (OSError, SafetensorError) as error:
        raise ArcError(f"cannot read {path} as saved logprobs: {error}") from None
    if saved.tolist() != list(windows) or logprobs.shape[2] != vocab_size:
        raise UsageError(
            f"{path} is of other tokens, {len(saved)} windows of {saved.shape[1]}: give the --text, "
            "--window-tokens, --windows and --seed that it was saved with, and the same tokenizer"
        )
    return logprobs, metadata.get("source", "")
