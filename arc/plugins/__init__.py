"""All that a plugin needs to describe and register a family or a drafter. It does not import torch.

The rest of the public surface is `arc.plugins.layers`, `arc.plugins.kernels`, `arc.plugins.chat` and `flags`.
"""

from arc.cache.stores.vectors import TILE_BYTES
from arc.models.config import (
    Count,
    DecoderConfig,
    Epsilon,
    LayerCount,
    Mlp,
    Rotary,
    Size,
    SlidingConfig,
    reading_config,
)
from arc.models.ple_config import PleConfig
from arc.models.rope import read_rope
from arc.models.shapes import Shape, mlp_shapes, weights_of
from arc.models.spec import ModelSpec, Routing, Weights
from arc.plugins.family import Family
from arc.plugins.hookspecs import hookimpl
from arc.speculative.autoregressive import AutoregressiveDrafter
from arc.speculative.drafter import Drafter, DraftPlan, DraftRequest
from arc.system.lazy import import_on_use
from arc.types.context import BuildContext, current_context
from arc.types.errors import ArcError, RequestError, UsageError
from arc.types.layouts import BLOCK
from arc.types.ranks import Cut, Ranks, rank_counts
from arc.types.rope import Rope
from arc.types.step import Step
from arc.types.stream import Recurrence, Ring, Stream
