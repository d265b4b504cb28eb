"""`--draft NAME` for DFlash, DFlash 2 and DSpark, which draft a whole block in one pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from arc.speculative.block_config import BlockConfig, read_block_config
from arc.speculative.drafter import Drafter, DraftPlan, DraftRequest, Loader
from arc.system.lazy import import_on_use
from arc.types.errors import ArcError, UsageError
from arc.types.step import NOT_FINITE
from arc.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.nn import Module

    from arc.cache.batch import Batch
    from arc.cache.inputs import Prefills
    from arc.cache.writer import Writer
    from arc.models.causal_lm import CausalLM
    from arc.models.decoder import Decoder
    from arc.speculative.block_network import BlockNetwork, build_network
    from arc.weights.shard import read_headers

import_on_use(__name__)

UNTAPPABLE = "has no single residual stream for a block drafter to read"


class BlockDrafter(Drafter):
    """Its cache holds context: a projection of the target's states, written by each of the target's passes.

    So it lacks no position, at any depth. A block's own keys and values lie beyond the row's length, where
    the pass that verifies the block overwrites them.
    """

    name = "block"

    @staticmethod
    def plan(request: DraftRequest) -> DraftPlan | None:
        checkpoint = Checkpoint.open(request.name)
        try:
            config = read_block_config(checkpoint.config)
        except ArcError as error:
            raise UsageError(f"--draft {request.name} cannot be used: {error}") from None
        if config is None:
            return None
        if mismatch := _mismatch(config, request):
            raise UsageError(f"--draft {request.name} cannot draft for {request.target.model_id}: {mismatch}")
        return DraftPlan(
            spec=config.spec(), checkpoint=checkpoint, taps=config.target_layer_ids, block=config.max_depth
        )

    @staticmethod
    def extend_target(model: CausalLM) -> None:
        if not getattr(model, "can_be_tapped", False):
            raise UsageError(f"--draft names a block drafter, but {type(model).__name__} {UNTAPPABLE}")

    def __init__(self, plan: DraftPlan, target: CausalLM, load: Loader) -> None:
        super().__init__(plan, target, load)
        assert plan.checkpoint
        config = read_block_config(plan.checkpoint.config)
        assert config

        def build(weights: Checkpoint | None) -> BlockNetwork:
            usual = () if config.tie_word_embeddings else ("embed_tokens.weight", "lm_head.weight")
            stored = read_headers(weights.weight_files()) if weights else usual
            return build_network(config, cast("Decoder", target), stored)

        self.network: BlockNetwork = load(plan.checkpoint, build)

    def networks(self) -> list[Module]:
        return [self.network]

    def key_balance(self, layer: int, first: int) -> Tensor:
        return self.network.blocks[layer - first].self_attn.key_balance(self.network.hidden_norm.gain)

    def observe(self, batch: Batch, hidden: Tensor, chunks: Prefills | None) -> None:
        self.network.write_context(hidden, Writer(self.cache, batch.tokens))

    def commit(self, rows: Tensor, before: Tensor, after: Tensor) -> None:
        self.cache.commit(rows, before, after, drafter=True)

    def propose(self, rows: Tensor, depth: int) -> Tensor | None:
        """Runs only as much of a block as the depth needs."""
        tables, network = self.rows, self.network
        size = depth + network.config.unused_rows
        block = tables.decodes(rows, 0, size)
        anchors = tables.tokens[rows, block.positions[:, 0]]
        hidden = network(anchors, size, Batch(self.cache, block, None, drafter=True))
        positions = tables.span(rows, 1, depth).T.contiguous()
        owners = rows.expand_as(positions).contiguous()

        def draw(drafts: int | slice, logits: Tensor) -> Tensor:
            # With the noise that the model will use there, so similar distributions give the same token.
            drawn = tables.draw(logits.flatten(0, -2), owners[drafts].flatten(), positions[drafts].flatten())
            return (drawn % NOT_FINITE).view(logits.shape[:-1])

        drafts = network.drafts(hidden, anchors, draw)
        tables.tokens[owners, positions] = drafts
        confidence = network.confidence(hidden, torch.cat([anchors[None], drafts[:-1]]))
        return None if confidence is None else confidence.T.contiguous()


def _mismatch(config: BlockConfig, request: DraftRequest) -> str | None:
    """What shows that the drafter was made for another target."""
    if (residual := request.spec.residual) is None:
        return f"that model {UNTAPPABLE}"
    for what, wanted, found in (
        ("hidden size", config.hidden_size, residual.width),
        ("vocabulary size", config.vocab_size, request.spec.vocab_size),
        ("number of layers", config.num_target_layers or residual.layers, residual.layers),
    ):
        if wanted != found:
            return f"it was made for another model, whose {what} is {wanted} and not {found}"
    if (deepest := max(config.target_layer_ids)) >= residual.tappable:
        return f"it reads layer {deepest}, and only layers 0 to {residual.tappable - 1} run on every token"
    return None
