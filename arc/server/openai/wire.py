"""The bodies that clients send, and their limits."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from arc.server.fields import MAX_MESSAGES, Body, Count, SamplingBody, Stop, Stops, ToolName, Tools
from arc.types.request import MAX_TOP_LOGPROBS

MAX_CHOICES = 128
MAX_SEQUENCES = 2048  # prompts times choices

_VERBATIM = Body.verbatim | {"schema", "parameters", "arguments", "json", "guided_json"}

TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Choices = Annotated[list[str], Meta(min_length=1)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which clients discard


class SchemaFormat(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str = ""
    description: str = ""
    strict: bool = True  # the schema is enforced either way


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's ways to shape an answer, of which a request takes one."""

    json: dict[str, Any] | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class GenerationBody(SamplingBody, kw_only=True):
    """What chat and completions both take."""

    harmless: ClassVar[frozenset[str]] = Body.harmless | {"guided_decoding_backend"}
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "continue_final_message": (False,),
        "echo": (False,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "modalities": (["text"],),
        "priority": (0,),
        "store": (False,),
        "suffix": ("",),
        "top_a": (0,),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
    }
    instead: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("best_of", "use_beam_search", "length_penalty"), "ask for n choices with logprobs"),
        **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict"), "use max_tokens"),
        "bad_words": "use logit_bias",
        "echo": "use prompt_logprobs, or /v1/completions",
        "enable_thinking": "use reasoning_effort, or put it in chat_template_kwargs",
        "function_call": "use tool_choice",
        "functions": "use tools",
        "grammar": "use structured_outputs.grammar",
        "store": "Arc stores no completions, so keep the reply in the client",
        "suffix": "write the model's fill-in-the-middle tokens into the prompt",
        "verbosity": "say in the prompt how long an answer should be",
    }
    verbatim: ClassVar[frozenset[str]] = _VERBATIM

    max_tokens: Count | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: int = 0
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    do_sample: bool | None = None
    stop: Stop | Stops = []
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    prompt_logprobs: TopCount | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    skip_special_tokens: bool = True


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True
    start_together: bool = False


# Clients send earlier replies back with whatever their library added, so messages take unknown keys.
class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Struct):
    function: FunctionCall
    id: str = ""


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    prefix: bool = False  # DeepSeek's and Mistral's spelling of `continue_final_message`
    function_call: Any = None  # declared so that it is refused rather than dropped
    audio: Any = None  # likewise


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class Thinking(Struct, forbid_unknown_fields=True):
    """DeepSeek's switch, with the budget that gateways add to it."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None


class Reasoning(Struct, forbid_unknown_fields=True):
    """OpenRouter's spelling of `reasoning_effort`."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None
    exclude: bool = False


Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class ChatBody(GenerationBody, kw_only=True):
    messages: Messages
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Tools = []  # kept as sent, since a template shows the model their keys in the client's order
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    thinking_token_budget: Count | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None  # unset: unless the last message is continued
    continue_final_message: bool = False


class TokenizeBody(Body, kw_only=True):
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = GenerationBody.neutral
    verbatim: ClassVar[frozenset[str]] = _VERBATIM

    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class DetokenizeBody(Body, kw_only=True):
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = GenerationBody.neutral

    tokens: list[int]
