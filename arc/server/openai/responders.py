"""Chat and text completions: from a body to the frontend's request, and from its events to a reply."""

import secrets
import time
from abc import abstractmethod
from typing import Any

import msgspec

from arc.frontend.events import Call, Completion, Event, TokenLogprob, Usage, fold
from arc.frontend.generation import Generation
from arc.frontend.request import PromptRequest, Settings
from arc.server.fields import SamplingBody, parse
from arc.server.openai import wire
from arc.server.openai.constraints import constraint
from arc.server.openai.conversation import chat_request
from arc.server.protocol import ApiError, Responder, ServerEvent, Service, Tally
from arc.types.errors import RequestError

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; a chat runs to the context limit
_SAME_NAMED_SETTINGS = set(Settings.__struct_fields__) & (
    set(wire.GenerationBody.__struct_fields__) - set(SamplingBody.__struct_fields__)
)
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_DONE = ServerEvent(msgspec.Raw(b"[DONE]"))


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class OpenAIResponder(Responder):
    """What the two kinds of completion share: the settings, and all that surrounds a choice."""

    whole_object = chunk_object = "text_completion"
    shows_reasoning = True

    def __init__(self, service: Service, body: wire.GenerationBody, id_prefix: str) -> None:
        model = service.frontend.check_model(body.model)
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed; leave out stream", "prompt_logprobs")
        self.body = body
        self.id = f"{id_prefix}-{secrets.token_hex(12)}"
        self.stream = body.stream
        self._frontend = service.frontend
        self._options = body.stream_options or wire.StreamOptions()
        self._options.include_usage |= service.settings.priced  # whoever bills for a stream needs its usage
        created = int(time.time())
        self._head = {"id": self.id, "object": self.chunk_object, "created": created, "model": model}
        self._usage = Usage()

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        choices = [self._choice(index, each, streaming=False) for index, each in enumerate(completions)]
        usage = _usage(completions[0].usage)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}

    @staticmethod
    def tally(reply: dict[str, Any]) -> Tally:
        cut_short = any(choice["finish_reason"] == "length" for choice in reply["choices"])
        return Tally(cut_short, reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"])

    def chunks(self, events: dict[int, list[Event]]) -> list[ServerEvent]:
        """One for each choice that has advanced, however far: a stream that is behind gets larger ones."""
        chunks = []
        for index, new_events in events.items():
            completion = fold(new_events)
            self._usage = completion.usage
            chunk = {**self._head, "choices": [self._choice(index, completion, streaming=True)]}
            if self._options.continuous_usage_stats:
                chunk["usage"] = _usage(self._usage)
            chunks.append(ServerEvent(chunk))
        return chunks

    def last_chunks(self, error: ApiError | None) -> list[ServerEvent]:
        if error:
            return [ServerEvent(error_body(error)), _DONE]
        if self._options.include_usage:
            return [ServerEvent({**self._head, "choices": [], "usage": _usage(self._usage)}), _DONE]
        return [_DONE]

    @abstractmethod
    def logprobs(self, completion: Completion) -> dict[str, Any] | None: ...

    @abstractmethod
    def _content(self, index: int, completion: Completion, streaming: bool) -> dict[str, Any]: ...

    def _choice(self, index: int, completion: Completion, streaming: bool) -> dict[str, Any]:
        choice = self._content(index, completion, streaming)
        choice.update(index=index, logprobs=self.logprobs(completion), finish_reason=completion.finish_reason)
        if self.body.return_token_ids:
            choice["token_ids"] = completion.token_ids
        if completion.prompt_logprobs is not None:
            choice["prompt_logprobs"] = _prompt_logprobs(completion.prompt_logprobs)
        return choice

    def _settings(self, logprobs: int | None) -> Settings:
        body = self.body
        fields = {name: getattr(body, name) for name in _SAME_NAMED_SETTINGS}
        fields["max_tokens"] = body.max_completion_tokens or body.max_tokens
        return body.settings(**fields, **constraint(body), logprobs=logprobs)


class TextResponder(OpenAIResponder):
    body: wire.CompletionBody

    def __init__(self, service: Service, body: bytes | dict[str, Any]) -> None:
        super().__init__(service, parse(wire.CompletionBody, body), "cmpl")
        self._text_settings = self._settings(self.body.logprobs)
        self.may_be_constrained = self._text_settings.shapes_answer

    def prepare(self) -> Generation:
        body = self.body
        if body.max_tokens == 0 and not body.echo:
            raise RequestError("max_tokens must be at least 1, unless echo is true", "max_tokens")
        request = PromptRequest(
            prompts=_prompts(body),
            settings=self._text_settings,
            add_special_tokens=body.add_special_tokens,
            echo=body.echo,
            start_together=body.start_together,
        )
        if request.settings.max_tokens is None:
            default = min(DEFAULT_COMPLETION_TOKENS, self._frontend.default_max_tokens)
            request.settings.max_tokens = max(default, body.min_tokens)
        return self._frontend.prepare(request, body.model)

    def _content(self, index: int, completion: Completion, streaming: bool) -> dict[str, Any]:
        return {"text": completion.text}

    def logprobs(self, completion: Completion) -> dict[str, Any] | None:
        if (entries := completion.logprobs) is None:
            return None
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else _top_by_text(entry) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }


class ChatResponder(OpenAIResponder):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    body: wire.ChatBody

    def __init__(self, service: Service, body: bytes | dict[str, Any]) -> None:
        super().__init__(service, parse(wire.ChatBody, body), "chatcmpl")
        settings = self._settings(self.body.top_logprobs if self.body.logprobs else None)
        self._request = chat_request(self.body, settings)
        self.may_be_constrained = self._request.may_be_constrained
        self.shows_reasoning = not (self.body.reasoning and self.body.reasoning.exclude)
        self._started: set[int] = set()  # the choices whose role has been sent

    def prepare(self) -> Generation:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.max_tokens == 0:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
        return self._frontend.prepare(self._request, body.model)

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        reply = super().whole(completions)
        if self.body.prompt_logprobs is not None:  # the choices share one prompt
            reply["prompt_logprobs"], *_ = [choice.pop("prompt_logprobs") for choice in reply["choices"]]
        return reply

    def _content(self, index: int, completion: Completion, streaming: bool) -> dict[str, Any]:
        reasoning, text, calls = completion.reasoning, completion.text, completion.calls
        message: dict[str, Any] = {} if index in self._started else {"role": "assistant"}
        self._started.add(index)
        if text or not (reasoning or calls):
            message["content"] = text
        elif not streaming:
            message["content"] = None
        if reasoning and self.shows_reasoning:
            message["reasoning_content"] = message["reasoning"] = reasoning  # clients read one or the other
        if calls:
            message["tool_calls"] = [tool_call(call, streaming) for call in calls]
        return {"delta" if streaming else "message": message}

    def logprobs(self, completion: Completion) -> dict[str, Any] | None:
        if (entries := completion.logprobs) is None:
            return None

        def token(entry: TokenLogprob) -> dict[str, Any]:
            return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.piece)}

        return {
            "content": [token(entry) | {"top_logprobs": list(map(token, entry.top))} for entry in entries]
        }


def tool_call(call: Call, streaming: bool = False) -> dict[str, Any]:
    index = {"index": call.index} if streaming else {}
    if call.name is None:
        return {**index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _top_by_text(entry: TokenLogprob) -> dict[str, float | None]:
    top: dict[str, float | None] = {}
    for candidate in (*entry.top, entry):
        top.setdefault(candidate.text, candidate.logprob)
    return top


def _prompts(body: wire.CompletionBody) -> list[Any]:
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


def _prompt_logprobs(entries: list[TokenLogprob]) -> list[dict[str, Any] | None]:
    """vLLM's shape. A token outside the alternatives has no rank, since the engine never sorts the rest."""

    def by_id(entry: TokenLogprob) -> dict[str, Any]:
        ranked = [(entry, None), *((each, rank) for rank, each in enumerate(entry.top, 1))]
        return {
            str(each.token): {"logprob": each.logprob, "rank": rank, "decoded_token": each.text}
            for each, rank in ranked
        }

    return [None, *map(by_id, entries)]
