"""The bodies that clients send. Items and tools take unknown keys, since clients send replies back as is."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from arc.server.fields import MAX_MESSAGES, Body, Count, SamplingBody, ToolName, Tools

_SEND_HISTORY = "Arc stores no conversations, so send the earlier input and output items again in input"


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class ReasoningItem(Struct):
    content: list[Part] = []
    summary: list[Part] = []


class Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""  # of a function
    input: str = ""  # of a custom tool


class CallOutput(Struct):
    call_id: str
    output: str | list[Part]


class Reference(Struct):
    id: str


class FunctionTool(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class InputFormat(Struct):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Struct):
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None


class Namespace(Struct):
    name: ToolName
    tools: Tools


class ToolChoice(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"  # of `allowed_tools`
    tools: list["ToolChoice"] = []


class Format(Struct, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # the schema is enforced either way


class TextOptions(Struct, forbid_unknown_fields=True):
    format: Format | None = None
    verbosity: str = "medium"


class Reasoning(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    max_tokens: Count | None = None
    # The thought is always sent whole, and the template decides which earlier ones the model sees.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    # `max_tool_calls` counts only the calls that the service itself runs.
    harmless: ClassVar[frozenset[str]] = Body.harmless | {
        "client_metadata",
        "max_tool_calls",
        "stream_options",
    }
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
    }
    instead: ClassVar[Mapping[str, str]] = {
        "previous_response_id": _SEND_HISTORY,
        "conversation": _SEND_HISTORY,
        "prompt": "Arc stores no prompts, so send the text as instructions and input",
        "background": "use stream for a long reply",
        "context_management": "shorten the history in the client",
        "top_logprobs": "/v1/chat/completions has logprobs",
        "messages": "use input",
        "max_tokens": "use max_output_tokens",
        "response_format": "use text.format",
        "reasoning_effort": "use reasoning.effort",
    }
    verbatim: ClassVar[frozenset[str]] = Body.verbatim | {"schema", "parameters", "arguments"}

    input: str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    thinking_token_budget: Count | None = None
    include: list[str] = []
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
