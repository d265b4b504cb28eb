"""A checkpoint's Jinja chat template, run in a sandbox with the conventions of transformers."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from arc.chat.format import Conversation
from arc.types.errors import RequestError

if TYPE_CHECKING:
    import jinja2

_TOKEN_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")
_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", *_TOKEN_NAMES})


class Template:
    def __init__(self, tokenizer_config: Mapping[str, Any], source: str | None = None) -> None:
        """`source`, the text of chat_template.jinja, takes the place of the config's own template."""
        declared = source or tokenizer_config.get("chat_template") or ""
        if isinstance(declared, list):
            self._sources = {entry["name"]: entry["template"] for entry in declared}
        else:
            self._sources = {"default": declared}
        self._compiled: dict[str, jinja2.Template] = {}
        self._tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in _TOKEN_NAMES
            if (token := tokenizer_config.get(name))
        }

    @property
    def exists(self) -> bool:
        return bool(self._sources.get("default"))

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def render(self, conversation: Conversation) -> str:
        if not self.exists:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        if reserved := _RESERVED.intersection(conversation.options):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        messages = conversation.messages
        if not (self.mentions("'developer'") or self.mentions('"developer"')):
            messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        name = "tool_use" if conversation.tools and "tool_use" in self._sources else "default"
        try:
            if name not in self._compiled:
                self._compiled[name] = _compile(self._sources[name])
            return self._compiled[name].render(
                conversation.options | self._tokens,
                messages=messages,
                tools=conversation.tools or None,
                add_generation_prompt=conversation.add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the model's chat template refused this: {error}", "messages") from error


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


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
