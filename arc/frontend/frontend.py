"""Checks a request against one model, and prepares its generation. Any thread may call this."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

import structlog

from arc.chat.codec import Codec
from arc.chat.format import ToolSyntax, ToolUse
from arc.chat.grammar import reply_grammar
from arc.chat.parser import ReplyParser, pending_reasoning
from arc.chat.text import Stops
from arc.config.resolve import EngineConfig
from arc.frontend import slices
from arc.frontend.choice import Choice, Vocabulary
from arc.frontend.conversation import shown_conversation, tool_use
from arc.frontend.generation import Generation
from arc.frontend.grammar_check import GrammarChecker
from arc.frontend.notices import warn_once
from arc.frontend.request import ChatRequest, PromptRequest, Settings
from arc.types.errors import RequestError
from arc.types.request import Limits, Request, Sampling, ThinkingBudget

MAX_TOKENIZE_CHARACTERS = 8 << 20
SAMPLING_DEFAULTS = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


log = structlog.get_logger()


class UnknownModelError(RequestError):
    pass


def load_codec(config: EngineConfig) -> Codec | None:
    codec = Codec.load(
        config.checkpoint,
        config.family.chat,
        config.spec.vocab_size,
        config.options.chat_template,
        config.options.default_chat_template_kwargs,
    )
    if codec is None:
        log.warning("no tokenizer.json: prompts must be token ids, and answers have no text")
    else:
        log.info("chat format", format=codec.format.summary)
    return codec


class Frontend:
    def __init__(
        self, config: EngineConfig, codec: Codec | None, limits: Limits, names: Sequence[str] = ()
    ) -> None:
        self.config = config
        self.codec = codec
        self.limits = limits
        self._checker = GrammarChecker(len(codec.tokenizer.pieces) if codec else 0)
        self.names = [*dict.fromkeys(filter(None, names))] or [config.options.model_id]
        self.name = self.names[0]
        self.adapters = [*config.options.lora_paths]  # their names
        self._stated = config.checkpoint.generation_defaults
        self.defaults: dict[str, Any] = SAMPLING_DEFAULTS | self._stated.sampling
        self.default_max_tokens = self._stated.max_new_tokens or limits.max_seq_len

    def announce(self) -> None:
        for name, value in self.defaults.items():
            source = "generation_config.json" if name in self._stated.sampling else "default"
            log.info("sampling default", name=name, value=value, source=source)
        if limit := self._stated.max_new_tokens:
            log.info("sampling default", name="max_tokens", value=limit, source="generation_config.json")
        if self._stated.notice:
            log.warning(self._stated.notice)

    def close(self) -> None:
        self._checker.close()

    def check_model(self, name: str | None) -> str:
        """The name under which to answer a request for this model. Raises if it is not served."""
        if name in self.names or name in self.adapters:
            return str(name)
        if name not in (None, "", "default", self.config.options.model_id):
            adapters = ", with the adapters that /v1/models lists" if self.adapters else ""
            raise UnknownModelError(
                f"the model {name!r} is not served here; {self.name!r} is{adapters}", "model"
            )
        return self.name

    def prepare(self, request: PromptRequest | ChatRequest, model: str | None = None) -> Generation:
        """Renders, tokenises and checks a request for this model or adapter, or raises RequestError."""
        name = self.check_model(model)
        adapter = name if name in self.adapters else ""
        if isinstance(request, ChatRequest):
            return Generation(self._chat(request, adapter), request.settings.n)
        return Generation(self._continue(request, adapter), request.settings.n)

    def tokenize(self, prompt: str | ChatRequest, add_special_tokens: bool = False) -> list[int]:
        """The prompt's token ids, even past the context limit."""
        text = prompt if isinstance(prompt, str) else self._render(prompt)[0]
        if len(text) > MAX_TOKENIZE_CHARACTERS:
            raise RequestError(f"the prompt has more than {MAX_TOKENIZE_CHARACTERS} characters", "prompt")
        return slices.encode(self._codec("prompt").tokenizer, text, add_special_tokens)

    def detokenize(self, tokens: list[int]) -> str:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.limits.vocab_size:
            raise RequestError(f"tokens has an id outside 0 to {self.limits.vocab_size - 1}", "tokens")
        return self._codec("tokens").tokenizer.decode(tokens)

    def _continue(self, request: PromptRequest, adapter: str) -> list[Choice]:
        settings = request.settings
        prompts = [
            self._encode(prompt, request.add_special_tokens) if isinstance(prompt, str) else prompt
            for prompt in request.prompts
        ]
        sequences = self._engine_requests(
            settings,
            prompts,
            scored=request.echo and settings.logprobs is not None,
            grammar=self._grammar(settings),
            adapter=adapter,
            cohort=secrets.token_hex(12) if request.start_together else None,
        )
        vocabulary, choices = self._vocabulary(settings), []
        for index, sequence in enumerate(sequences):
            echo = request.prompts[index // settings.n] if request.echo else None
            choices.append(Choice(sequence, settings, vocabulary, ReplyParser(None, None), echo))
        return choices

    def _chat(self, request: ChatRequest, adapter: str) -> list[Choice]:
        settings = request.settings
        text, tools = self._render(request)
        codec = self._codec("messages")
        tags, last = codec.format.reasoning_tags, request.conversation.messages[-1]
        # After an empty message the reply starts as any other does.
        continues = request.conversation.continue_final_message and bool(
            last["content"] or codec.open_thought(last)
        )
        if not continues:
            tags = pending_reasoning(text, tags)
        elif tags and codec.open_thought(last) is not None:
            tags = ("", tags[1])
        elif settings.response_schema is not None:
            param = settings.format_param
            raise RequestError(f"{param} holds a whole answer, so it cannot continue a message", param)
        else:
            tags = None
        thinking = _thinking_budget(request.thinking_budget, tags, codec)
        try:
            prompt = self._encode(text, add_special_tokens=False)
            grammar = self._grammar(settings, tools, tags)
            sequences = self._engine_requests(
                settings, [prompt], grammar=grammar, thinking=thinking, adapter=adapter
            )
        except RequestError as error:
            error.param = request.messages_param if error.param == "prompt" else error.param
            raise
        vocabulary = self._vocabulary(settings)._replace(
            strip_space=codec.tokenizer.strips_space and not continues
        )
        return [
            Choice(
                each, settings, vocabulary, ReplyParser(tags, tools, codec.reasoning_tokens, continues), None
            )
            for each in sequences
        ]

    def _codec(self, param: str) -> Codec:
        if self.codec is None:
            raise RequestError(
                f"{param} needs a tokenizer, and this model has no tokenizer.json; "
                "send token ids as the prompt of /v1/completions",
                param,
            )
        return self.codec

    def _vocabulary(self, settings: Settings) -> Vocabulary:
        if self.codec is None and not settings.stop:
            return Vocabulary.without_text(self.limits.vocab_size)
        tokenizer = self._codec("stop").tokenizer
        stops = [settings.stop] if isinstance(settings.stop, str) else settings.stop
        if settings.skip_special_tokens:
            return Vocabulary(tokenizer.pieces, tokenizer.visible_pieces, Stops(stops, tokenizer.hidden))
        return Vocabulary(tokenizer.pieces, tokenizer.pieces, Stops(stops))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self._codec("prompt").tokenizer
        return slices.encode(tokenizer, text, add_special_tokens, self.limits.max_seq_len)

    def _render(self, request: ChatRequest) -> tuple[str, tuple[ToolSyntax, ToolUse] | None]:
        """The prompt's text, and the calls that the reply may make."""
        codec = self._codec("messages")
        tools = tool_use(request, codec.format)
        return codec.render(shown_conversation(request, codec.format)), tools

    def _grammar(
        self,
        settings: Settings,
        tools: tuple[ToolSyntax, ToolUse] | None = None,
        reasoning_tags: tuple[str, str] | None = None,
    ) -> str | None:
        """The reply's grammar, if any. It is tried here, so that a bad schema is never queued."""
        schema, rule = settings.response_schema, settings.response_rule
        if not settings.shapes_answer and tools is None:
            return None
        param = settings.format_param if settings.shapes_answer else "tools"
        tokenizer = self._codec(param).tokenizer
        refusal = f"{param} has a {'schema' if rule is None else 'grammar'} that cannot be enforced"
        try:
            grammar = reply_grammar(tokenizer.grammar_literal, schema, tools, reasoning_tags, rule)
        except RequestError as error:
            raise RequestError(f"{refusal}: {error}", param) from error
        if grammar is None:
            return None
        if tokenizer.guidance is None:
            raise RequestError(f"{param} cannot be enforced with this model's kind of tokenizer", param)
        for name in ("ignore_eos", "min_tokens"):
            if getattr(settings, name):
                raise RequestError(f"{name} cannot be combined with {param}, which says where to end", name)
        if fault := self._checker.fault(grammar):
            raise RequestError(f"{refusal}: {fault}", param)
        return grammar

    def _sampling(self, settings: Settings, choice: int) -> Sampling:
        given = {name: value for name, value in settings.sampling.items() if value is not None}
        values: dict[str, Any] = self.defaults | given
        if settings.do_sample is False and "temperature" not in given:
            values["temperature"] = 0.0
        if settings.do_sample is not None and settings.do_sample != (values["temperature"] > 0):
            raise RequestError(f"do_sample contradicts a temperature of {values['temperature']}", "do_sample")
        # Clients spell "every token" as 0 or -1, and "only the likeliest" as a top_p of 0.
        if not 0 < values["top_k"] < self.limits.vocab_size:
            values["top_k"] = 0
        if values["top_p"] == 0:
            values |= {"top_p": 1.0, "top_k": 1}
        seed = self.config.options.seed if settings.seed is None else settings.seed
        return Sampling(**values, logit_bias=settings.logit_bias, seed=_choice_seed(seed, choice))

    def _engine_requests(
        self, settings: Settings, prompts: list[list[int]], scored: bool = False, **shared: Any
    ) -> list[Request]:
        """One for each choice of each prompt. If `scored`, the prompts' logprobs are wanted in any case."""
        tops = [top for top in (settings.logprobs, settings.prompt_logprobs) if top is not None]
        # The engine scores a prompt only on its way to a first token.
        unset = max(self.default_max_tokens, settings.min_tokens)
        max_tokens = unset if settings.max_tokens is None else max(settings.max_tokens, 1)
        samplings = [self._sampling(settings, choice) for choice in range(settings.n)]
        parent = secrets.token_hex(12)
        requests: list[Request] = []
        for prompt in prompts:
            room = self.limits.max_seq_len - len(prompt)
            if 0 < room < settings.min_tokens:
                raise RequestError(f"min_tokens is more than the {room} left in the context", "min_tokens")
            for sampling in samplings:
                request = Request(
                    id=f"{parent}-{len(requests)}",
                    parent=parent,
                    prompt=prompt,
                    max_tokens=min(max_tokens, room),
                    min_tokens=settings.min_tokens,
                    sampling=sampling,
                    stop_token_ids=settings.stop_token_ids,
                    ignore_eos=settings.ignore_eos,
                    logprobs=max(tops, default=None),
                    score_from=1 if scored or settings.prompt_logprobs is not None else None,
                    cache_salt=settings.cache_salt,
                    **shared,
                )
                requests.append(request)
            self.limits.check(requests[-1])
        return requests


def _thinking_budget(
    budget: int | None, pending: tuple[str, str] | None, codec: Codec
) -> ThinkingBudget | None:
    """The engine's form of a budget, given the reasoning tags that the reply has yet to write."""
    if budget is None or pending is None:
        return None
    opening, closing = (codec.tokenizer.encode(tag, add_special_tokens=False) for tag in pending)
    if len(closing) > 1 or not {*opening[:1], *closing} <= set(codec.tokenizer.added_ids.values()):
        warn_once("a thinking budget has no effect on this model: its reasoning tags are not tokens")
        return None
    return ThinkingBudget(min(budget, 1 << 30) + len(opening), opening[0] if opening else -1, closing[0])


def _choice_seed(seed: int | None, choice: int) -> int | None:
    """The seed of one choice. It is hashed, so that the second choice of seed 7 is not the first of 8."""
    if seed is None or (choice == 0 and -(1 << 63) <= seed < 1 << 63):
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed}/{choice}".encode()).digest()[:7], "little")
