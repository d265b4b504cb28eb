"""A step as a model sees it."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from arc.cache.inputs import Decodes, Prefills
from arc.cache.manager import Cache
from arc.cache.readers import Readers, Wanted
from arc.cache.stores.heads import HeadStore, Launches
from arc.cache.stores.recurrent import RecurrentLayer, RecurrentStore
from arc.cache.stores.ring import RingLayer, RingStore
from arc.cache.stores.vectors import VectorLayer, VectorStore
from arc.cache.tokens import Tokens
from arc.kernels.attention.heads import Heads
from arc.kernels.branches import Branch

W = TypeVar("W", bound=Wanted)


class Batch:
    """The step's tokens in one flat list, the generated ones first, and the way to their caches."""

    def __init__(
        self, cache: Cache, decodes: Decodes | None, prefills: Prefills | None, drafter: bool = False
    ) -> None:
        """A drafter's pass sees only its own streams, numbered from 0, and so does the model's."""
        self.tokens = Tokens(decodes, prefills)
        self.rows, self.positions = self.tokens.rows, self.tokens.positions
        self.decodes, self.prefills, self.chunks = decodes, prefills, prefills.chunks if prefills else []
        self._layers = [(store, index) for store, index in cache.layers if store.stream.drafter == drafter]
        # A bound on the `Wanted` tokens, if no other token is read and the bound is low.
        self.few_wanted: int | None = None
        self.on_narrowing: Callable[[Wanted], None] | None = None
        self._decode_plans: dict[HeadStore, Launches] = {}
        self._prefill_plans: dict[HeadStore, Any] = {}
        for store in cache.stores.values():
            if isinstance(store, HeadStore) and store.stream.drafter == drafter:
                self._decode_plans[store] = store.plan_launches(decodes) if decodes else []
                self._prefill_plans[store] = store.plan_prefill(prefills) if prefills else None

    def attend(self, layer: int, heads: Heads, scale: float) -> Tensor:
        """Caches the keys and values in the model's `layer`th stream, and attends: [tokens, heads, dim]."""
        store, index = self._layers[layer]
        assert isinstance(store, HeadStore)
        if not self.prefills:
            return store.decode_all(index, heads, self._decode_plans[store], scale)
        decoding = None
        if self.decodes:  # that is bound by memory, and the chunks by arithmetic
            launches, generated = self._decode_plans[store], heads.qkv[: self.decodes.positions.numel()]
            decoding = Branch(lambda _: store.decode_all(index, heads, launches, scale), generated)
        prefilled = store.prefill(index, heads, self._prefill_plans[store], scale)
        return self.tokens.overlay(prefilled, decoding.join() if decoding else None)

    def readers(self) -> Readers:
        """The tokens that need logits, for layers that only read streams. Set `ModelSpec.shares_streams`."""
        return self._narrowed(Readers(self._layers, self._decode_plans, self.tokens))

    def wanted(self) -> Wanted:
        """The tokens that need logits, for a model that runs the rest of the pass only on those."""
        return self._narrowed(Wanted(self.tokens, self.few_wanted))

    def _narrowed(self, wanted: W) -> W:
        if self.on_narrowing and wanted.count:
            self.on_narrowing(wanted)
        return wanted

    def vectors(self, layer: int) -> VectorLayer:
        """The model's `layer`th stream, which must be one of paged vectors."""
        store, index = self._layers[layer]
        assert isinstance(store, VectorStore)
        return VectorLayer(store, index, self.tokens)

    def ring(self, layer: int) -> RingLayer:
        """The model's `layer`th stream, which must be a ring."""
        store, index = self._layers[layer]
        assert isinstance(store, RingStore)
        return RingLayer(store, index, self.tokens)

    def state(self, layer: int) -> RecurrentLayer:
        """The model's `layer`th stream, which must be a recurrent state.

        Ask for it before projecting its inputs: its kernel reads the step's plan while that product runs.
        """
        store, index = self._layers[layer]
        assert isinstance(store, RecurrentStore)
        return RecurrentLayer(store, index, self.tokens.once(store, lambda: store.plan(self.tokens)))
