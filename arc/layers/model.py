"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.layers.linear import Linear
from arc.weights.load import Conversion
from arc.weights.shard import StoredTensor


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

    def attach_mtp(self) -> None:
        """Adds the block that `ModelSpec.mtp` describes, as `self.mtp`, before any weights are loaded.

        `mtp(tokens, hidden, batch)` gives its hidden states, and `mtp.logits(hidden)` their logits.
        """
        raise NotImplementedError

    def stored_name(self, path: str) -> str:
        """A checkpoint's name for a module or parameter. By default they are named alike."""
        return path

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Where each tensor of a checkpoint goes."""
        targets: dict[str, Tensor | None] = {}
        for path, module in self.named_modules():
            if isinstance(module, Linear):
                for name, part, bias in module.stored_parts(path):
                    targets |= {f"{name}.weight": part.weight, f"{name}.bias": bias}
                    if module.format:
                        targets[f"{name}.{module.format.scales_name}"] = part.scales
            else:
                targets |= dict(module.named_parameters(path, recurse=False))
        return {self.stored_name(name): x.detach() for name, x in targets.items() if x is not None}

    def conversions(self, stored: Mapping[str, StoredTensor]) -> dict[str, Conversion]:
        """Those of `checkpoint_tensors` that are not plain copies, given the checkpoint's headers."""
        conversions: dict[str, Conversion] = {}
        for path, module in self.named_modules():
            if isinstance(module, Linear) and module.format:
                for name, part, _ in module.stored_parts(path):
                    conversions |= module.format.conversions(self.stored_name(name), part)
        return conversions

    def finish_dummy(self) -> None:
        """Called once every tensor is random, to mend those that cannot hold just any value."""
        for module in self.modules():
            if isinstance(module, Linear) and module.format:
                module.format.finish_dummy(module.matrix)

    def ignores(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model has no place for it."""
        return False
