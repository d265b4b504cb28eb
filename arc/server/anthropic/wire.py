"""The bodies that clients send. Blocks and tools take unknown keys, such as `cache_control`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from arc.server.fields import MAX_MESSAGES, Body, Count, SamplingBody, Stops, ToolName, Tools

Blocks = str | list[dict[str, Any]]


class Typed(Struct):
    type: str


class TextBlock(Struct):
    text: str


class ThinkingBlock(Struct):
    thinking: str


class ToolUseBlock(Struct):
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(Struct):
    tool_use_id: str
    content: Blocks = ""
    is_error: bool = False


class Source(Struct):
    type: str
    data: str = ""
    content: Blocks = ""


class DocumentBlock(Struct):
    source: Source
    title: str = ""
    context: str = ""


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class Tool(Struct):
    name: ToolName
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool = False


class ToolChoice(Struct, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    display: str | None = None  # the thought is always sent whole, since the next turn may need it


class Format(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: Format | None = None


class MessagesBody(SamplingBody, kw_only=True):
    harmless: ClassVar[frozenset[str]] = Body.harmless | {"inference_geo", "speed", "diagnostics"}
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {"mcp_servers": ([],)}
    instead: ClassVar[Mapping[str, str]] = {
        "mcp_servers": "connect to them in the client, and send their tools",
        "stop": "use stop_sequences",
        "response_format": "use output_config.format",
    }
    verbatim: ClassVar[frozenset[str]] = Body.verbatim | {"input", "input_schema", "schema"}

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Blocks = ""
    tools: Tools = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the earlier name of `output_config.format`
    context_management: dict[str, Any] = {}
    stop_sequences: Stops = []
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    chat_template_kwargs: dict[str, Any] = {}
