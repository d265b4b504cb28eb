"""What a drafter answers for: guessing a row's next tokens, on the device alone.

A row of length L has its newest token at position L, not yet fed. Drafts go to the positions after it in the
row's own token table, where the model then reads them as it would any token.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from arc.models.spec import ModelSpec
from arc.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from arc.cache.batch import Batch
    from arc.cache.inputs import Prefills
    from arc.cache.manager import Cache
    from arc.models.causal_lm import CausalLM, Loadable
    from arc.runner.rows import Rows


class DraftRequest(NamedTuple):
    """What the options ask for."""

    name: str  # the value of --draft
    depth: int
    target: Checkpoint
    spec: ModelSpec  # the target's
    dummy_weights: bool
    describe: Callable[[Checkpoint], ModelSpec]  # for a checkpoint of any family that is served


@dataclass(frozen=True, kw_only=True)
class DraftPlan:
    """What a drafter needs, as far as the engine must plan for it."""

    spec: ModelSpec | None = None  # its streams and weights
    checkpoint: Checkpoint | None = None  # its own, if it has one; every rank holds it whole
    lookback: int = 0  # how many of a row's newest positions its cache may lack, and it feeds again
    lookahead: int = 0  # its entry for position p is computed from the token at p + lookahead
    taps: tuple[int, ...] = ()  # the target's layers after which it reads the residual stream
    block: int | None = None  # the most drafts, if one pass makes them all


class Loader(Protocol):
    def __call__(
        self, checkpoint: Checkpoint, build: Callable[[Checkpoint | None], Loadable] = ..., /
    ) -> Any:
        """Loads a checkpoint of any family; or, with `build`, into the network that this returns.

        That is called on the meta device, with the checkpoint, or with None if the weights are to be random.
        """


class Drafter(ABC):
    name: ClassVar[str]

    @staticmethod
    @abstractmethod
    def plan(request: DraftRequest) -> DraftPlan | None:
        """Plans without torch, or raises `UsageError`. None leaves the request to the next drafter."""

    @staticmethod  # noqa: B027
    def extend_target(model: CausalLM) -> None:
        """Adds modules to the target before it is loaded, so that its checkpoint fills them too."""

    def __init__(self, plan: DraftPlan, target: CausalLM, load: Loader) -> None:
        """Takes its weights."""
        self.lookback, self.lookahead, self.taps = plan.lookback, plan.lookahead, plan.taps

    def key_balance(self, layer: int, first: int) -> Tensor:
        """`Attention.key_balance` of one of its streams of heads, which the spec numbers from `first`."""
        raise NotImplementedError

    def networks(self) -> list[Module]:
        """Its modules, whose projections start-up prepares as it does the target's."""
        return []

    def row_views(self) -> list[Tensor]:
        """What it keeps of each row outside the cache, as tensors [rows, n, ...], for a swap to copy."""
        return []

    def attach(self, rows: Rows, cache: Cache) -> None:
        self.rows, self.cache = rows, cache

    @abstractmethod
    def propose(self, rows: Tensor, depth: int) -> Tensor | None:
        """Writes `depth` drafts for each of these rows. Any valid ids will do: bad ones only cost time.

        It may return its confidence [rows, depth]: each draft's chance to be kept, if those before it are.
        With a `lookback` it is also called at depth 0, whenever its cache would otherwise lack more.
        """

    def observe(self, batch: Batch, hidden: Tensor, chunks: Prefills | None) -> None:  # noqa: B027
        """Sees each of the target's passes, with its final hidden states, or else its `taps` side by side.

        `chunks` are the tokens for it to prefill: with a `lookback`, those that are replayed too.
        """

    def commit(self, rows: Tensor, before: Tensor, after: Tensor) -> None:  # noqa: B027
        """Learns that the rows' positions from `before` to `after` are verified."""
