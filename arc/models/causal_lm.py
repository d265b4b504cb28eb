"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.layers.lora import AdapterPool
from arc.types.step import Step


class Loadable(nn.Module):
    """What a family may tell the loader. By default a checkpoint holds just the module's own tensors."""

    def stored_name(self, path: str) -> str:
        """A checkpoint's name for a module or parameter."""
        return path

    def usual_name(self, name: str) -> str:
        """Translates a tensor's name to the scheme of `stored_name`, if checkpoints come under several."""
        return name

    def ignores(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model has no place for it."""
        return False

    def tied_names(self) -> tuple[str, str] | None:
        """The stored names of the embedding table and of the head, while the one serves as the other."""
        return None

    def untie(self) -> None:
        """Adds a head of its own, for a checkpoint that stores one. It runs on the meta device."""
        raise NotImplementedError

    def finish_dummy(self) -> None:
        """Mends the tensors that cannot hold just any value, once all are random."""


class CausalLM(Loadable, ABC):
    """A language model. `forward` runs inside CUDA graphs: it must not wait for the device or branch on a
    tensor's values."""

    adapter_pool: AdapterPool | None = None  # set by the loader

    @abstractmethod
    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Maps token ids [tokens] to final hidden states [tokens, hidden]."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def key_balance(self, layer: int) -> Tensor:
        """`Attention.key_balance` of the layer that writes this stream."""

    def attach_mtp(self) -> None:
        """Adds the block that `ModelSpec.mtp` describes, as `self.mtp`, before any weights are loaded.

        `mtp(tokens, hidden, batch)` gives its hidden states, and `mtp.logits(hidden)` their logits.
        """
        raise NotImplementedError

    def counts(self, step: Step) -> Mapping[str, int]:
        """What a step adds to the family's own counters. It runs on the host, outside any graph."""
        return {}
