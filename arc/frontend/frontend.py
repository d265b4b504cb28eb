"""Checks a request against one model, and turns it into a job. Any thread may call this."""

import hashlib
import re
import secrets
from typing import Any

import structlog
from llguidance import LLMatcher

from arc.chat.codec import Codec
from arc.chat.format import Conversation, ToolSyntax, ToolUse
from arc.chat.grammar import reply_grammar
from arc.chat.parser import ReplyParser, pending_reasoning
from arc.config.resolve import EngineConfig
from arc.frontend.choice import ChatChoice, Choice, TextChoice, Vocabulary
from arc.frontend.generation import Job
from arc.server.openai import wire
from arc.server.openai.conversation import plain_messages, response_schema, template_options, tool_use
from arc.types.errors import ArcError, RequestError
from arc.types.request import Limits, Request, Sampling

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; a chat runs to the context limit
SAMPLING_DEFAULTS = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


class UnknownModelError(RequestError):
    pass


def load_codec(config: EngineConfig) -> Codec | None:
    codec = Codec.load(config.checkpoint, config.family.chat, config.spec.vocab_size)
    if codec is None:
        structlog.get_logger().warning(
            "no tokenizer.json: prompts must be token ids, and answers have no text"
        )
    else:
        structlog.get_logger().info("chat format", format=codec.format.summary)
    return codec


class Service:
    def __init__(
        self, config: EngineConfig, codec: Codec | None, limits: Limits, name: str | None = None
    ) -> None:
        self.config = config
        self.codec = codec
        self.limits = limits
        self.name = name or config.options.model_id
        stated = config.checkpoint.generation_config
        self._stated = {key: stated[key] for key in SAMPLING_DEFAULTS if stated.get(key) is not None}
        if stated.get("do_sample") is False:
            self._stated["temperature"] = 0.0
        self.defaults: dict[str, Any] = SAMPLING_DEFAULTS | self._stated
        try:
            limits.check(
                Request(id="", prompt=[0], max_tokens=1, sampling=self._sampling(wire.Generation(), 0))
            )
        except (RequestError, TypeError) as error:
            raise ArcError(
                f"generation_config.json has a sampling setting that is not valid: {error}"
            ) from error

    def announce(self) -> None:
        for name, value in self.defaults.items():
            source = "generation_config.json" if name in self._stated else "default"
            structlog.get_logger().info("sampling default", name=name, value=value, source=source)

    def check_model(self, name: str | None) -> None:
        if name not in (None, "", "default", self.name, self.config.options.model_id):
            raise UnknownModelError(f"the model {name!r} is not served here; {self.name!r} is", "model")

    def completion(self, body: wire.CompletionRequest) -> Job:
        self.check_model(body.model)
        if body.max_tokens == 0 and not body.echo:
            raise RequestError("max_tokens must be at least 1, unless echo is true", "max_tokens")
        given = _prompts(body)
        prompts = [
            self._encode(prompt, body.add_special_tokens, "prompt") if isinstance(prompt, str) else prompt
            for prompt in given
        ]
        job_id = f"cmpl-{secrets.token_hex(12)}"
        requests = self._requests(
            body,
            job_id,
            prompts,
            DEFAULT_COMPLETION_TOKENS,
            logprobs=body.logprobs,
            score_from=1 if body.echo and body.logprobs is not None else None,
            grammar=self._grammar(body),
            cohort=job_id if body.start_together else None,
        )
        vocabulary = self._vocabulary(body)
        choices: list[Choice] = [
            TextChoice(index, request, body, vocabulary, given[index // body.n])
            for index, request in enumerate(requests)
        ]
        return Job(job_id, self.name, body, choices)

    def chat(self, body: wire.ChatRequest) -> Job:
        self.check_model(body.model)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.max_tokens == 0:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
        chat_format = self._codec("messages").format
        tools = tool_use(body, chat_format)
        text = self._render(body)
        tags = pending_reasoning(text, chat_format.reasoning_tags)
        job_id = f"chatcmpl-{secrets.token_hex(12)}"
        try:
            requests = self._requests(
                body,
                job_id,
                [self._encode(text, False, "messages")],
                self.limits.max_seq_len,
                logprobs=body.top_logprobs if body.logprobs else None,
                grammar=self._grammar(body, tools, tags),
            )
        except RequestError as error:
            error.param = "messages" if error.param == "prompt" else error.param
            raise
        vocabulary = self._vocabulary(body)
        choices: list[Choice] = [
            ChatChoice(index, request, body, vocabulary, ReplyParser(tags, tools))
            for index, request in enumerate(requests)
        ]
        return Job(job_id, self.name, body, choices)

    def tokenize(self, body: wire.TokenizeRequest) -> dict[str, Any]:
        self.check_model(body.model)
        if body.prompt is not None and body.messages is None:
            text, add_special_tokens = body.prompt, body.add_special_tokens
        elif body.messages is not None and body.prompt is None:
            chat = wire.ChatRequest(
                messages=body.messages,
                tools=body.tools,
                chat_template_kwargs=body.chat_template_kwargs,
                add_generation_prompt=body.add_generation_prompt,
            )
            tool_use(chat, self._codec("messages").format)
            text, add_special_tokens = self._render(chat), False
        else:
            raise RequestError("give either prompt or messages", "prompt")
        if len(text) > wire.MAX_TOKENIZE_CHARACTERS:
            raise RequestError(
                f"the prompt has more than {wire.MAX_TOKENIZE_CHARACTERS} characters", "prompt"
            )
        tokens = self._codec("prompt").tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self.limits.max_seq_len}

    def detokenize(self, body: wire.DetokenizeRequest) -> dict[str, Any]:
        self.check_model(body.model)
        if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < self.limits.vocab_size:
            raise RequestError(f"tokens has an id outside 0 to {self.limits.vocab_size - 1}", "tokens")
        return {"prompt": self._codec("tokens").tokenizer.decode(body.tokens)}

    def _codec(self, param: str) -> Codec:
        if self.codec is None:
            raise RequestError(
                f"{param} needs a tokenizer, and this model has no tokenizer.json; "
                "send token ids as the prompt of /v1/completions",
                param,
            )
        return self.codec

    def _vocabulary(self, body: wire.Generation) -> Vocabulary:
        if self.codec is None and not body.stop:
            return Vocabulary.without_text(self.limits.vocab_size)
        tokenizer = self._codec("stop").tokenizer
        shown = tokenizer.visible_pieces if body.skip_special_tokens else tokenizer.pieces
        return Vocabulary(tokenizer.pieces, shown)

    def _encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        tokenizer = self._codec(param).tokenizer
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, limit=self.limits.max_seq_len)

    def _render(self, body: wire.ChatRequest) -> str:
        codec = self._codec("messages")
        return codec.render(
            Conversation(
                messages=plain_messages(body.messages, codec.format),
                tools=[] if body.tool_choice == "none" else body.tools,
                options=template_options(body, codec.format),
                response_schema=response_schema(body.response_format),
                add_generation_prompt=body.add_generation_prompt,
            )
        )

    def _grammar(
        self,
        body: wire.Generation,
        tools: tuple[ToolSyntax, ToolUse] | None = None,
        reasoning_tags: tuple[str, str] | None = None,
    ) -> str | None:
        """Compiled here once, so that a schema that cannot be enforced is refused before it is queued."""
        schema = response_schema(body.response_format)
        if schema is None and tools is None:
            return None
        param = "tools" if schema is None else "response_format"
        tokenizer = self._codec(param).tokenizer
        refusal = f"{param} has a schema that cannot be enforced"
        try:
            grammar = reply_grammar(tokenizer.grammar_literal, schema, tools, reasoning_tags)
        except RequestError as error:
            raise RequestError(f"{refusal}: {error}", param) from error
        if grammar is None:
            return None
        if tokenizer.guidance is None:
            raise RequestError(f"{param} cannot be enforced with this model's kind of tokenizer", param)
        for name in ("ignore_eos", "min_tokens"):
            if getattr(body, name):
                raise RequestError(f"{name} cannot be combined with {param}, which says where to end", name)
        matcher = LLMatcher(tokenizer.guidance, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            # Without the position in, and the listing of, a grammar that the client never saw.
            reason = re.sub(r"^at \S+ |\n\s*\d+ \|.*", "", matcher.get_error(), flags=re.DOTALL)
            raise RequestError(f"{refusal}: {' '.join(reason.split())[:500]}", param)
        return grammar

    def _sampling(self, body: wire.Generation, choice: int) -> Sampling:
        settings = self.defaults | {
            name: value for name in self.defaults if (value := getattr(body, name)) is not None
        }
        if body.do_sample is False and body.temperature is None:
            settings["temperature"] = 0.0
        if body.do_sample is not None and body.do_sample != (settings["temperature"] > 0):
            raise RequestError(
                f"do_sample contradicts a temperature of {settings['temperature']}", "do_sample"
            )
        # Clients spell "every token" as 0 or -1, and "only the likeliest" as a top_p of 0.
        if not 0 < settings["top_k"] < self.limits.vocab_size:
            settings["top_k"] = 0
        if settings["top_p"] == 0:
            settings |= {"top_p": 1.0, "top_k": 1}
        seed = self.config.options.seed if body.seed is None else body.seed
        return Sampling(**settings, logit_bias=body.logit_bias, seed=_choice_seed(seed, choice))

    def _requests(
        self, body: wire.Generation, job_id: str, prompts: list[list[int]], max_tokens: int, **shared: Any
    ) -> list[Request]:
        if (asked := body.max_completion_tokens or body.max_tokens) is not None:
            max_tokens = max(asked, 1)
        samplings = [self._sampling(body, choice) for choice in range(body.n)]
        requests: list[Request] = []
        for prompt in prompts:
            room = self.limits.max_seq_len - len(prompt)
            if 0 < room < body.min_tokens:
                raise RequestError(f"min_tokens is more than the {room} left in the context", "min_tokens")
            for sampling in samplings:
                request = Request(
                    id=f"{job_id}-{len(requests)}",
                    prompt=prompt,
                    max_tokens=min(
                        max_tokens if asked is not None else max(max_tokens, body.min_tokens), room
                    ),
                    min_tokens=body.min_tokens,
                    sampling=sampling,
                    stop_token_ids=body.stop_token_ids,
                    ignore_eos=body.ignore_eos,
                    cache_salt=body.cache_salt,
                    **shared,
                )
                requests.append(request)
            self.limits.check(requests[-1])
        return requests


def _prompts(body: wire.CompletionRequest) -> list[Any]:
    """Each prompt, as text or as token ids."""
    kinds = set() if isinstance(body.prompt, str) else set(map(type, body.prompt))
    if int in kinds and len(kinds) > 1:
        raise RequestError("prompt mixes token ids with whole prompts", "prompt")
    prompts: list[Any] = [body.prompt] if kinds <= {int} else list(body.prompt)
    if len(prompts) * body.n > wire.MAX_SEQUENCES:
        raise RequestError(
            f"{len(prompts)} prompts times n={body.n} is past the limit of {wire.MAX_SEQUENCES} sequences",
            "prompt",
        )
    return prompts


def _choice_seed(seed: int | None, choice: int) -> int | None:
    """Hashed, so that the second choice of seed 7 is not the first of seed 8."""
    if seed is None or (choice == 0 and -(1 << 63) <= seed < 1 << 63):
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed}/{choice}".encode()).digest()[:7], "little")
