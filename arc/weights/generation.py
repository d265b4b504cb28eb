"""generation_config.json: how the model's authors would have it sampled."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from arc.types.errors import ArcError, RequestError
from arc.types.request import Limits, Request, Sampling

SAMPLING_KEYS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
# transformers' settings that change its replies but not Arc's, each with the value that does nothing.
_NOT_APPLIED: dict[str, int | None] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings", "top_h", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    "max_length": 20,  # what old versions of transformers wrote unasked
}


class _Stated(Sampling, frozen=True, kw_only=True):
    do_sample: bool = True
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


class GenerationDefaults(msgspec.Struct, frozen=True):
    sampling: dict[str, Any]  # only the settings that are stated
    max_new_tokens: int | None  # for a request that sets no limit
    not_applied: tuple[str, ...]

    @property
    def notice(self) -> str | None:
        keys = ", ".join(self.not_applied)
        return f"generation_config.json sets {keys}, which Arc does not apply" if keys else None

    @classmethod
    def read(cls, content: Mapping[str, Any]) -> "GenerationDefaults":
        """Checks the file's content, or refuses it with the key at fault."""
        keys = [
            key for key in (*SAMPLING_KEYS, "do_sample", "max_new_tokens") if content.get(key) is not None
        ]
        try:
            stated = msgspec.convert({key: content[key] for key in keys}, _Stated, strict=False)
            # As in a request, a top_k below 1 is none, and a top_p of 0 keeps one token.
            usual = msgspec.structs.replace(stated, top_k=max(stated.top_k, 0), top_p=stated.top_p or 1)
            request = Request(id="", prompt=[0], max_tokens=1, sampling=usual)
            Limits(vocab_size=1, max_seq_len=2, eos_token_ids=()).check(request)
        except (ValueError, RequestError, msgspec.ValidationError) as error:
            raise ArcError(f"generation_config.json has a setting that is not valid: {error}") from None
        sampling = {key: getattr(stated, key) for key in keys if key in SAMPLING_KEYS}
        if not stated.do_sample:
            sampling["temperature"] = 0.0
        not_applied = (key for key, idle in _NOT_APPLIED.items() if content.get(key) not in (None, [], idle))
        return cls(sampling, stated.max_new_tokens, tuple(not_applied))
