"""The bodies that clients send, and their limits. Anywhere in them, null means absent, and 2.0 means 2."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from arc.server.body import load_json, normalise
from arc.types.errors import RequestError
from arc.types.request import MAX_TOP_LOGPROBS

MAX_CHOICES = 128
MAX_SEQUENCES = 2048  # prompts times choices
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOOLS = 512
MAX_MESSAGES = 16384

# Labels and routing hints, which no answer depends on.
_HARMLESS = frozenset(
    {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
)
# Features that Arc lacks, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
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
_VERBATIM = frozenset({"schema", "parameters", "arguments", "chat_template_kwargs"})

TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
ToolName = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None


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


class GenerationBody(Body, kw_only=True):
    """What chat and completions both take."""

    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: int = 0
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    temperature: float | None = None
    do_sample: bool | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""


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


class Reasoning(Struct, forbid_unknown_fields=True):
    """OpenRouter's spelling of `reasoning_effort`."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool = False


Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
# Kept as sent, since a template shows the model their keys in the client's order.
Tools = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]


class ChatBody(GenerationBody, kw_only=True):
    messages: Messages
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


B = TypeVar("B", bound=Body)


def parse(kind: type[B], body: bytes | dict[str, Any]) -> B:
    fields = load_json(body) if isinstance(body, bytes) else body
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    known = {}
    for name, value in fields.items():
        if value is None or name in _HARMLESS:
            continue
        if name in kind.__struct_fields__:
            known[name] = value
        elif value not in _NEUTRAL.get(name, ()):
            other = f" other than {json.dumps(_NEUTRAL[name][0])}" if name in _NEUTRAL else ""
            raise RequestError(f"unsupported parameter: {name[:100]}{other}", name[:100])
    try:
        return msgspec.convert(normalise(known, _VERBATIM), kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise RequestError(str(error).replace("`$.", "`"), named and named[1]) from error
