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
    logprobs: int | None = None  # alternatives reported per token; None reports no logprobs at all
    skip_special_tokens: bool = True
    cache_salt: str = ""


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
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    effort_param: str = "reasoning_effort"  # the field that a refusal of the effort names
