"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.layers.experts import Experts
from arc.layers.linear import Linear
from arc.quant.method import FORMS
from arc.quant.projection import Projection
from arc.types.ranks import Cut
from arc.weights.load import Load, check_headers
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

    def usual_name(self, name: str) -> str:
        """For checkpoints that come under several schemes: a tensor's name in that of `stored_name`."""
        return name

    def ignores(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model has no place for it."""
        return False

    def finish_dummy(self) -> None:
        """Called once every tensor is random, to mend those that cannot hold just any value."""
        for module in self.modules():
            if isinstance(module, Linear) and module.packing and module.scales is not None:
                FORMS[module.packing].finish_dummy(module.weight, module.scales, module.inputs**-0.5)

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """All that the model holds, by name. Without packing or ranks, that is a checkpoint."""
        tensors: dict[str, Tensor | None] = {name: x for name, x, _ in self._other_parameters()}
        for part in self.projections():
            held = {"weight": part.matrix.weight, "scales": part.matrix.scales, "bias": part.bias}
            tensors |= {part.name(suffix): x for suffix, x in held.items()}
        return {name: x.detach() for name, x in tensors.items() if x is not None}

    def projections(self) -> Iterator[Projection]:
        for path, module in self.named_modules():
            if isinstance(module, Linear):
                yield from module.projections(path, self.stored_name)

    def follow(self, stored: Mapping[str, StoredTensor]) -> None:
        """Before anything is allocated: a matrix that is stored in another packed form than the config
        implies is held in that one."""
        for path, module in self.named_modules():
            if isinstance(module, Linear) and module.packing and not module.matrix.rotated:
                form = next(module.projections(path, self.stored_name)).stored_form(stored)
                if form and form.packing != module.packing:
                    module.hold(form.packing)

    def loads(self, model_id: str, stored: Mapping[str, StoredTensor]) -> list[Load]:
        """How each of the model's tensors is filled. Refuses a checkpoint whose headers do not match."""
        loads = [Load.copy(*parameter) for parameter in self._other_parameters()]
        loads += [load for part in self.projections() for load in part.loads(stored)]
        elsewhere = {
            self.stored_name(f"{path}.{part}")
            for path, module in self.named_modules()
            if isinstance(module, Experts)
            for part in module.elsewhere
        }
        check_headers(
            model_id, stored, loads, lambda name: name.rpartition(".")[0] in elsewhere or self.ignores(name)
        )
        return loads

    def _other_parameters(self) -> Iterator[tuple[str, Tensor, Cut | None]]:
        """A module that holds only a rank's share of one says so in a dict of its own, `cuts`."""
        for path, module in self.named_modules():
            if not isinstance(module, Linear):
                for name, x in module.named_parameters(recurse=False):
                    stored_name = self.stored_name(f"{path}.{name}" if path else name)
                    yield stored_name, x, getattr(module, "cuts", {}).get(name)
