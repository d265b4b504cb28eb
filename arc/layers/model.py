"""What the engine asks of a model."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.layers.linear import Linear


class CausalLM(nn.Module, ABC):
    """`forward` runs inside CUDA graphs: it must not wait for the device or branch on a tensor's values."""

    @abstractmethod
    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Token ids [tokens] to final hidden states [tokens, hidden]."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def key_balance(self, layer: int) -> Tensor:
        """See `Attention.key_balance`."""

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Where each tensor of a checkpoint goes. By default, modules are named as the checkpoint's are."""
        targets: dict[str, Tensor] = {}
        for path, module in self.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                if isinstance(module, Linear) and module.parts:
                    pieces = parameter.data.split(list(module.parts.values()))
                    parent = path[: path.rfind(".") + 1]
                    targets |= {
                        f"{parent}{part}.{name}": piece
                        for part, piece in zip(module.parts, pieces, strict=True)
                    }
                else:
                    targets[f"{path}.{name}"] = parameter.data
        return targets

    def ignores(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model has no place for it."""
        return False
