"""A request as the engine takes it, and what comes back."""

from typing import Literal, NamedTuple

from msgspec import Struct

from arc.types.errors import ContextLimitError, RequestError

MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 256
# Stands in for the logprob of an impossible token, since JSON has no -Infinity.
LOGPROB_FLOOR = -9999.0

FinishReason = Literal["stop", "length", "error"]


class Sampling(Struct, frozen=True, kw_only=True):
    """Applied in order: bias and penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    # Any integer. A draw depends on the seed and the token's position alone, never on the batch.
    seed: int | None = None
    presence_penalty: float = 0.0  # presence and frequency count generated tokens only
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    logit_bias: dict[int, float] = {}


class ThinkingBudget(NamedTuple):
    """A thought that is still open after this many of the reply's tokens is made to close."""

    tokens: int
    opening: int  # the tag's first token, or -1 if the prompt has opened the thought
    closing: int


class Request(Struct, frozen=True, kw_only=True):
    """One sequence. Several choices for one prompt are several requests, which share its pages."""

    id: str
    prompt: list[int]
    max_tokens: int  # the context limit may end it sooner, also with "length"
    min_tokens: int = 0
    sampling: Sampling = Sampling()
    stop_token_ids: tuple[int, ...] = ()  # besides the model's own end-of-sequence tokens
    ignore_eos: bool = False
    logprobs: int | None = None  # alternatives reported per token; None reports no logprobs at all
    # Report logprobs for prompt[score_from:]; at least 1, since nothing predicts the first token.
    score_from: int | None = None
    # For tests of the decode kernels: the scored tokens get their arithmetic, as if they were generated.
    score_as_decoding: bool = False
    grammar: str | None = None  # in llguidance's format
    thinking: ThinkingBudget | None = None
    adapter: str = ""  # the name of a LoRA adapter; without one, the model is as -m names it
    cache_salt: str = ""
    parent: str = ""  # requests with one parent, such as the choices of a prompt, share one turn in admission
    # Requests of one cohort, submitted between the same two steps, decode only once all are prefilled.
    cohort: str | None = None


class Logprob(Struct, frozen=True, array_like=True):
    """The model's own logprob of a token, before temperature and penalties."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # most likely first


class Output(Struct, kw_only=True, omit_defaults=True):
    """What one step added to one request. The last has a `finish_reason`; a cancelled one gets no more."""

    id: str
    tokens: list[int] = []  # includes the stop token that ended the request
    logprobs: list[Logprob] = []  # one per token, if asked for
    finish_reason: FinishReason | None = None
    error: str | None = None
    fault: Literal["request", "engine"] = "request"  # whose the error is
    # These three come once, with the first token.
    prompt_logprobs: list[Logprob] = []
    cached_tokens: int = 0
    queued_seconds: float = 0.0

    def extend(self, later: "Output") -> None:
        if not self.tokens:
            self.prompt_logprobs, self.cached_tokens = later.prompt_logprobs, later.cached_tokens
            self.queued_seconds = later.queued_seconds
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish_reason, self.error, self.fault = later.finish_reason, later.error, later.fault


class Limits(Struct, frozen=True, kw_only=True):
    """What an engine can take. The server checks with the same code before it sends anything."""

    vocab_size: int
    max_seq_len: int
    eos_token_ids: tuple[int, ...]
    adapters: dict[str, str] = {}  # the digest of each one's contents, by name

    def stop_tokens(self, request: Request) -> frozenset[int]:
        return frozenset(request.stop_token_ids + (() if request.ignore_eos else self.eos_token_ids))

    def check(self, request: Request) -> None:
        sampling = request.sampling
        if request.adapter and request.adapter not in self.adapters:
            raise RequestError(f"there is no adapter named {request.adapter!r}", "model")
        if not request.prompt:
            raise RequestError("the prompt is empty", "prompt")
        if len(request.prompt) >= self.max_seq_len:
            raise ContextLimitError.of(f"{len(request.prompt)} tokens", self.max_seq_len)
        for param, ids, most in (
            ("prompt", request.prompt, self.max_seq_len),
            ("stop_token_ids", request.stop_token_ids, MAX_STOP_TOKENS),
            ("logit_bias", list(sampling.logit_bias), MAX_LOGIT_BIASES),
        ):
            if len(ids) > most:
                raise RequestError(f"{param} has {len(ids)} entries; the limit is {most}", param)
            if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
                token = min(ids) if min(ids) < 0 else max(ids)
                raise RequestError(f"{param} has token id {token}, outside 0 to {self.vocab_size - 1}", param)
        # Each condition is written so that NaN fails it.
        for param, valid, expected in (
            ("max_tokens", request.max_tokens >= 1, "at least 1"),
            ("min_tokens", 0 <= request.min_tokens <= request.max_tokens, "between 0 and max_tokens"),
            ("logprobs", 0 <= (request.logprobs or 0) <= MAX_TOP_LOGPROBS, f"0 to {MAX_TOP_LOGPROBS}"),
            ("score_from", request.score_from is None or request.score_from >= 1, "at least 1"),
            ("temperature", 0 <= sampling.temperature <= 100, "between 0 and 100"),
            ("top_k", sampling.top_k >= 0, "at least 0"),
            ("top_p", 0 < sampling.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= sampling.min_p <= 1, "between 0 and 1"),
            ("presence_penalty", -2 <= sampling.presence_penalty <= 2, "between -2 and 2"),
            ("frequency_penalty", -2 <= sampling.frequency_penalty <= 2, "between -2 and 2"),
            ("repetition_penalty", 0.01 <= sampling.repetition_penalty <= 100, "between 0.01 and 100"),
            ("logit_bias", all(abs(b) <= 100 for b in sampling.logit_bias.values()), "between -100 and 100"),
        ):
            if not valid:
                raise RequestError(f"{param} must be {expected}", param)
