"""What a caller asks the frontend for. Each protocol translates its request bodies into these."""

from typing import Any, Literal

from msgspec import Struct

from arc.chat.format import Conversation


class Settings(Struct, kw_only=True):
    """How to generate. Sampling settings left at None come from the model's defaults."""

    max_tokens: int | None = None  # None is the model's default; 0 only echoes the prompt
    min_tokens: int = 0
    n: int = 1  # choices for each prompt
    sampling: dict[str, float | None] = {}  # by their names in SAMPLING_DEFAULTS
    do_sample: bool | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    response_schema: dict[str, Any] | None = None
    response_rule: str | None = None  # in the schema's place: a Lark expression, from `arc.chat.grammar`
    format_param: str = "response_format"  # the field that a refusal of either names
    logprobs: int | None = None  # alternatives reported per token; None reports no logprobs at all
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    skip_special_tokens: bool = True
    cache_salt: str = ""

    @property
    def shapes_answer(self) -> bool:
        return self.response_schema is not None or self.response_rule is not None


class PromptRequest(Struct, kw_only=True):
    """Continues each prompt, which is text or token ids, with no chat template."""

    prompts: list[str | list[int]]
    settings: Settings
    add_special_tokens: bool = True
    echo: bool = False  # the text and the logprobs begin with the prompt's
    start_together: bool = False


class ChatRequest(Struct, kw_only=True):
    """Writes the next turn of a conversation."""

    conversation: Conversation
    settings: Settings
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None  # the one tool that a required call must name
    allowed_tools: list[str] | None = None  # the model is shown every tool, and may call only these
    # By name. Calls are held to these in full, whatever is shown.
    tool_schemas: dict[str, dict[str, Any]] = {}
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    effort_param: str = "reasoning_effort"  # the field that a refusal of the effort names
    messages_param: str = "messages"  # likewise, of the prompt
    thinking_budget: int | None = None  # the most tokens in a thought

    @property
    def may_be_constrained(self) -> bool:
        """Whether preparing it can include compiling a grammar."""
        tools = self.conversation.tools
        strict = any(tool["function"].get("strict") for tool in tools)
        strict |= self.allowed_tools is not None or bool(self.tool_schemas)
        return self.settings.shapes_answer or (bool(tools) and (strict or self.tool_choice == "required"))

    def switch_thinking(self, on: bool) -> None:
        """Turns thinking off; or on, at a middling effort unless the request has its own."""
        self.reasoning_effort = (self.reasoning_effort or "medium") if on else "none"
