"""What a plugin says about how its models converse."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from arc.chat.reader import Parse, Reader, Reply


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools in OpenAI's shape, except that `content` is always a string, a call's
    `arguments` are an object, and earlier reasoning is under `reasoning_content`."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # `chat_template_kwargs`
    response_schema: dict[str, Any] | None = None  # for formats that show it to the model
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # the codec sees to this, and a format need not


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """What one reply may do with tools."""

    schemas: Mapping[str, Mapping[str, Any]]  # the parameters of each tool that may be called, by name
    required: bool = False
    parallel: bool = True
    strict: bool = False  # optional calls are held to their schemas too
    lax: frozenset[str] = frozenset()  # the tools that did not ask for `strict`


class ToolSyntax(Protocol):
    """How a model writes tool calls."""

    @property
    def opening(self) -> str:
        """The text that starts the calls. Empty if they can only be the whole answer."""

    def parse(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[None]:
        """Reads an answer into content and calls. Returning before the text ends finishes the reply."""

    def grammar(self, use: ToolUse, literal: Callable[[str], str]) -> str:
        """Lark rules, among them `calls`: all that follows the first `opening`."""


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    summary: str  # announced at start-up
    render: Callable[[Conversation], str]  # the whole prompt, with its BOS; may raise RequestError
    tools: ToolSyntax | None = None
    reasoning_tags: tuple[str, str] | None = None
    # The template options that each `reasoning_effort` stands for. The other usual levels do nothing.
    efforts: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {"none": {}})
    # Tags that a message must not be able to forge and that parsers must see. Tokens that the
    # tokenizer flags as special are guarded anyway, and are hidden from replies unless listed here.
    control_tokens: tuple[str, ...] = ()
