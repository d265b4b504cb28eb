"""What the user asked of an engine. None means unset: `arc.config.resolve` then chooses, and says why."""

from typing import Any, Literal, get_args, get_type_hints

from msgspec import Struct, msgpack

from arc.cache.stores import CACHE_TYPES
from arc.quant import QUANTIZE
from arc.quant.rotated import EXPERT_BITS, EXPERT_CODES
from arc.types.context import Fp8Activations
from arc.types.errors import UsageError
from arc.weights.adapter import MAX_RANK

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
DEFAULT_PAGE_SIZE = 64
PAGE_SIZES = (4, 8, 16, 32, 64, 128, 256)
DEFAULT_MAX_LORAS = 8
DUMMY_LORA_RANK = 16
BENCH_OPTIONS = ("simulated_acceptance", "dummy_loras", "dummy_lora_rank")  # only `arc bench` has these


class EngineOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An engine's options. Each field is the command-line option of the same name."""

    model_id: str = DEFAULT_MODEL
    revision: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None  # a file's path
    default_chat_template_kwargs: dict[str, Any] = {}
    hf_overrides: dict[str, Any] = {}
    lora: tuple[str, ...] = ()  # each is NAME=PATH
    max_loras: int | None = None
    dummy_weights: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    tp: int | None = None
    expert_bits: int | None = None
    expert_code: str | None = None
    quantize: str | None = None
    fp8_activations: Fp8Activations = "auto"
    pa_cache_type: str | None = None
    paged_attn: Literal["auto", "on", "off"] = "auto"
    pa_context_len: int | None = None
    pa_memory_mb: int | None = None
    pa_memory_fraction: float | None = None
    pa_host_memory_mb: int | None = None
    pa_block_size: int | None = None
    max_seqs: int | None = None
    max_seq_len: int | None = None
    max_step_tokens: int | None = None
    max_mixed_tokens: int | None = None
    prefix_cache_n: int | None = None
    draft: str | None = None
    mtp_depth: int | None = None
    simulated_acceptance: float | None = None
    dummy_loras: int | None = None
    dummy_lora_rank: int | None = None
    seed: int | None = None
    # Not an option: the flags of the --config file, as text. The environment beats them.
    file_flags: dict[str, str] = {}

    @property
    def speculates(self) -> bool:
        return self.mtp_depth != 0 and (self.draft is not None or self.mtp_depth is not None)

    @property
    def lora_paths(self) -> dict[str, str]:
        """Each adapter's folder or hub name, by the name that it is served under."""
        return {name: path for name, _, path in (each.partition("=") for each in self.lora)}

    def check(self) -> None:
        """Refuses what is wrong on any machine and for any model."""
        self.check_each()
        self._check_together()

    def check_each(self) -> None:
        for field, choices in CHOICES.items():
            if (value := getattr(self, field)) is not None and value not in choices:
                accepted = ", ".join(map(str, choices))
                raise UsageError(f"{option_name(field)} is {value!r}; it accepts {accepted}")
        for field, least in MINIMUMS.items():
            if (value := getattr(self, field)) is not None and value < least:
                raise UsageError(f"{option_name(field)} must be at least {least}, not {value}")
        for field in ("revision", "tokenizer", "chat_template"):
            if (value := getattr(self, field)) is not None and not value.strip():  # an unset shell variable
                raise UsageError(f"{option_name(field)} is empty")
        for field in ("default_chat_template_kwargs", "hf_overrides"):
            try:
                msgpack.encode(getattr(self, field))  # as other processes will get it
            except (TypeError, ValueError, OverflowError, RecursionError) as error:
                raise UsageError(f"{option_name(field)} cannot be used: {error}") from None
        names = [each.partition("=")[0] for each in self.lora]
        for each, name in zip(self.lora, names, strict=True):
            if not (name.strip() and name.isprintable() and each.partition("=")[2].strip()):
                raise UsageError(f"--lora takes NAME=PATH, not {each!r}")
            if names.count(name) > 1:
                raise UsageError(f"--lora gives the name {name!r} twice")
        if (self.dummy_lora_rank or 0) > MAX_RANK:
            raise UsageError(f"--dummy-lora-rank must be at most {MAX_RANK}, not {self.dummy_lora_rank}")
        if self.pa_memory_fraction is not None and not 0 < self.pa_memory_fraction <= 1:
            raise UsageError(
                f"--pa-memory-fraction must be above 0 and at most 1, not {self.pa_memory_fraction}"
            )
        if self.simulated_acceptance is not None and not 0 <= self.simulated_acceptance <= 1:
            raise UsageError(f"--simulated-acceptance must be from 0 to 1, not {self.simulated_acceptance}")

    def _check_together(self) -> None:
        if self.simulated_acceptance is not None and self.draft is None and self.mtp_depth is None:
            raise UsageError("--simulated-acceptance needs drafts: give --draft or --mtp-depth")
        if self.dummy_lora_rank and not self.dummy_loras:
            raise UsageError("--dummy-lora-rank needs --dummy-loras")
        for name in self.lora_paths.keys() & {"default", self.model_id}:
            raise UsageError(f"--lora cannot take the name {name!r}, which stands for the model itself")
        sizes = [option_name(field) for field in CACHE_SIZES if getattr(self, field) is not None]
        if len(sizes) > 1:
            raise UsageError(f"{' and '.join(sizes)} each set the size of the cache; give only one")
        if self.paged_attn == "off" and self.pa_cache_type is not None:
            raise UsageError(
                "--pa-cache-type is for the paged cache, which --paged-attn off turns off. "
                "The eager cache is unquantised, or TurboQuant with ARC_TURBOQUANT_KV=1"
            )
        if self.paged_attn == "off" and self.prefix_cache_n:
            raise UsageError("--prefix-cache-n needs the paged cache; with --paged-attn off it can only be 0")
        if self.paged_attn == "off" and self.pa_host_memory_mb:
            raise UsageError("--pa-host-memory-mb needs the paged cache, which --paged-attn off turns off")


CHOICES: dict[str, tuple[str | int, ...]] = {
    **{
        field: get_args(get_type_hints(EngineOptions)[field])
        for field in ("device", "dtype", "fp8_activations", "paged_attn")
    },
    "expert_bits": EXPERT_BITS,
    "expert_code": tuple(EXPERT_CODES),
    "quantize": tuple(QUANTIZE),
    "pa_cache_type": tuple(CACHE_TYPES),
    "pa_block_size": PAGE_SIZES,
}
MINIMUMS = {
    "tp": 1,
    "max_loras": 1,
    "dummy_loras": 1,
    "dummy_lora_rank": 1,
    "pa_context_len": 1,
    "pa_memory_mb": 1,
    "pa_host_memory_mb": 0,
    "max_seqs": 1,
    "max_seq_len": 2,
    "max_step_tokens": 1,
    "max_mixed_tokens": 1,
    "prefix_cache_n": 0,
    "mtp_depth": 0,
}
CACHE_SIZES = ("pa_context_len", "pa_memory_mb", "pa_memory_fraction")


def option_name(field: str) -> str:
    return "--" + field.replace("_", "-")
