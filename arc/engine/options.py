"""What the user asked of an engine. None means unset: `arc.engine.config` then chooses, and says why."""

from typing import Literal

from msgspec import Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class EngineOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Each field is the command-line option of the same name."""

    model_id: str = DEFAULT_MODEL
    dummy_weights: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    pa_cache_type: str | None = None
    paged_attn: Literal["auto", "on", "off"] = "auto"
    pa_context_len: int | None = None
    pa_memory_mb: int | None = None
    pa_memory_fraction: float | None = None
    pa_block_size: int | None = None
    max_seqs: int | None = None
    max_seq_len: int | None = None
    max_step_tokens: int | None = None
    prefix_cache_n: int | None = None
    seed: int | None = None
