"""The public base classes and blocks that a family's model is built from."""

from arc.cache.batch import Batch
from arc.cache.readers import Readers
from arc.cache.stores.ring import RingLayer
from arc.cache.stores.vectors import VectorLayer
from arc.cache.tokens import Tokens
from arc.distributed.collectives import all_reduce_sum
from arc.kernels.delta.layer import DeltaInputs
from arc.layers.attention import Attention
from arc.layers.experts import Experts, SparseMLP
from arc.layers.linear import (
    ColumnParallelLinear,
    GatedMLP,
    GeluMLP,
    Head,
    Linear,
    RowParallelLinear,
    tied_logits,
)
from arc.layers.norm import RMSNorm, ZeroCentredRMSNorm
from arc.layers.rotary import rotary_cos_sin
from arc.models.causal_lm import CausalLM
from arc.models.decoder import Decoder, DecoderLayer
from arc.models.ple_decoder import PleDecoder
