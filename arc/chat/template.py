"""A checkpoint's Jinja chat template, run in a sandbox with the conventions of transformers."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NoReturn

from arc.chat.files import named_tokens
from arc.chat.format import Conversation
from arc.types.errors import RequestError
from arc.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    import jinja2

_RESERVED = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "unk_token"}


class Template:
    def __init__(
        self,
        tokenizer_config: Mapping[str, Any],
        source: str | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """`source`, the text of --chat-template, takes the place of the config's own templates."""
        declared = source or tokenizer_config.get("chat_template") or ""
        if isinstance(declared, list):
            declared = {entry["name"]: entry["template"] for entry in declared}
        self._sources: dict[str, str] = declared if isinstance(declared, dict) else {"default": declared}
        self._compiled: dict[str, jinja2.Template] = {}
        self._tokens = named_tokens(dict(tokenizer_config))
        self.is_override = bool(source)
        self.has_rendered = False
        self.checkpoint = checkpoint  # for a format that depends on more than the template

    @property
    def exists(self) -> bool:
        return bool(self._sources.get("default"))

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def compile(self, name: str = "default") -> "jinja2.Template":
        if name not in self._compiled:
            self._compiled[name] = _compile(self._sources[name])
        return self._compiled[name]

    def render(self, conversation: Conversation) -> str:
        self.has_rendered = True
        if not self.exists:
            raise RequestError(
                "this model has no chat template; use /v1/completions or --chat-template", "messages"
            )
        if reserved := _RESERVED.intersection(conversation.options):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        messages = conversation.messages
        if not (self.mentions("'developer'") or self.mentions('"developer"')):
            messages = developer_as_system(messages)
        name = "tool_use" if conversation.tools and "tool_use" in self._sources else "default"
        try:
            return self.compile(name).render(
                {"documents": None} | self._tokens | conversation.options,
                messages=messages,
                tools=conversation.tools or None,
                add_generation_prompt=conversation.add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the model's chat template refused this: {error}", "messages") from error


def developer_as_system(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Renames developer messages. At the start they join the system prompt: many formats take only one."""
    leading = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    if any(message["role"] == "developer" for message in leading):
        prompt = "\n\n".join(message["content"] for message in leading)
        messages = [{**leading[0], "content": prompt}, *messages[len(leading) :]]
    return [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]


def _compile(source: str) -> "jinja2.Template":
    # Every plugin imports this module, and `arc flags` must start quickly.
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    # `generation` blocks only mark the assistant's text for training.
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    return environment.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source))


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
