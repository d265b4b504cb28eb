"""The tokens that need logits. What leaves nothing in the cache has to run only on these."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from arc.cache.inputs import Decodes
from arc.cache.stores.base import Store
from arc.cache.stores.heads import HeadStore, Launches
from arc.cache.tokens import Tokens
from arc.kernels.attention.heads import Heads


class Wanted:
    """The step's generated tokens, and then those of its chunks that need logits."""

    def __init__(self, tokens: Tokens, count: int | None = None) -> None:
        """They are padded to `count`, or else to the step's bound."""
        self.count = self._total = len(tokens.rows)
        self.queries: Decodes | None = None
        self._places: Tensor | None = None
        if (prefills := tokens.prefills) is None:
            return
        decodes = tokens.decodes.regroup(1) if tokens.decodes else None
        room = prefills.bounds.logits if count is None else count - (len(decodes.rows) if decodes else 0)
        owners, positions = prefills.expand(prefills.logits_from, prefills.ends, room)
        places = positions + (prefills.places - prefills.starts)[owners]
        rows, last_prompt = prefills.chunk_rows[owners], positions
        if decodes:
            places = torch.cat([torch.arange(len(decodes.rows), device=places.device), places])
            rows, last_prompt = torch.cat([decodes.rows, rows]), torch.cat([decodes.last_prompt, last_prompt])
            positions = torch.cat([decodes.positions[:, 0], positions])
        self.count, self._places = len(rows), places.masked_fill_(positions < 0, self._total)
        self.queries = Decodes(rows, positions[:, None], last_prompt)

    def select(self, x: Tensor) -> Tensor:
        """Picks these tokens from a tensor of all the step's."""
        return x if self._places is None else x[self._places.clamp_max(self._total - 1)]

    def spread(self, x: Tensor) -> Tensor:
        """The reverse of `select`, with zeros elsewhere."""
        if self._places is None:
            return x
        return x.new_zeros(self._total + 1, *x.shape[1:]).index_copy_(0, self._places, x)[:-1]


class Readers(Wanted):
    """For layers that have no keys of their own, and only read another layer's stream.

    They attend as decoding queries do, once the stream's owner has written the step's tokens.
    """

    def __init__(
        self, layers: Sequence[tuple[Store, int]], plans: Mapping[HeadStore, Launches], tokens: Tokens
    ) -> None:
        """`plans` are those of the step's decodes, which serve as they are if it has nothing else."""
        super().__init__(tokens)
        self._layers, self._plans = layers, plans
        if self.queries:
            self._plans = {store: store.plan_launches(self.queries) for store in plans}

    def attend(self, layer: int, heads: Heads, scale: float) -> Tensor:
        """As `Batch.attend`, for heads that are only queries."""
        store, index = self._layers[layer]
        assert isinstance(store, HeadStore)
        return store.decode_all(index, heads, self._plans[store], scale)
