"""A checkpoint's tokenizer and chat format, loaded together."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from arc.chat.files import TokenizerFiles
from arc.chat.format import ChatFormat, Conversation
from arc.chat.template import Template
from arc.chat.tokenizer import Tokenizer
from arc.types.errors import ArcError, RequestError
from arc.weights.checkpoint import Checkpoint

_END_MARK = secrets.token_hex(8)  # finds the end of a message in a prompt


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    format: ChatFormat
    default_options: Mapping[str, Any] = field(default_factory=dict)  # under each conversation's own

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        choose_format: Callable[[Template], ChatFormat],
        vocab_size: int,
        template_path: str | None = None,
        default_options: Mapping[str, Any] = {},
    ) -> "Codec | None":
        """Reads the checkpoint's tokenizer and template. None if it has no tokenizer.json."""
        if (files := TokenizerFiles.read(checkpoint)) is None:
            if template_path or default_options:
                raise ArcError(f"{checkpoint.model_id} has no tokenizer.json, so no chat template can apply")
            return None
        template = _load_template(files, checkpoint, template_path)
        chat_format = choose_format(template)
        tokenizer = Tokenizer(files.source, vocab_size, checkpoint.eos_token_ids, chat_format.control_tokens)
        codec = cls(tokenizer, chat_format, default_options)
        if template_path or default_options:
            codec._check_overrides(template)
        return codec

    @property
    def reasoning_tokens(self) -> list[int]:
        """The reasoning tags' ids, if each tag is one token."""
        tags, ids = self.format.reasoning_tags or (), self.tokenizer.added_ids
        return [ids[tag] for tag in tags] if all(tag in ids for tag in tags) else []

    def render(self, conversation: Conversation) -> str:
        """The prompt, in which only the format's own control tokens will be encoded as such."""
        guard, options = self.tokenizer.guard, conversation.options
        # Defaults come first, for a format in which the later of two names for one setting wins.
        defaults = {key: value for key, value in self.default_options.items() if key not in options}
        guarded = replace(
            conversation,
            messages=[self._guard_message(message) for message in conversation.messages],
            tools=guard(conversation.tools),
            options=defaults | guard(options),
            response_schema=guard(conversation.response_schema),
        )
        return (
            self._render_unfinished(guarded)
            if guarded.continue_final_message
            else self.format.render(guarded)
        )

    def open_thought(self, message: dict[str, Any]) -> str | None:
        """The reasoning of a message that ends inside its thought. None if it does not."""
        if self.format.reasoning_tags is None or message["role"] != "assistant":
            return None
        (opening, closing), content = self.format.reasoning_tags, message["content"].lstrip()
        if content.startswith(opening) and closing not in content:
            return content.removeprefix(opening)
        return None if content else message.get("reasoning_content")

    def _render_unfinished(self, conversation: Conversation) -> str:
        """The prompt up to the end of the last message's text, without what would close its turn."""
        *earlier, last = conversation.messages
        if last.get("tool_calls"):
            raise RequestError("messages: a last message with tool calls cannot be continued", "messages")
        if self.format.reasoning_tags and (thought := self.open_thought(last)) is not None:
            opening, closing = self.format.reasoning_tags
            prompt = self.format.render(replace(conversation, messages=earlier, add_generation_prompt=True))
            if prompt.rstrip().endswith(closing):
                raise RequestError(
                    "messages: a thought cannot be continued while thinking is off", "messages"
                )
            if prompt.rstrip().endswith(opening):
                prompt = prompt.rstrip().removesuffix(opening)
            return prompt + opening + thought
        messages = [*earlier, {**last, "content": last["content"] + _END_MARK}]
        prompt = self.format.render(replace(conversation, messages=messages, add_generation_prompt=False))
        if _END_MARK not in prompt:
            raise RequestError(
                "messages: the model's template leaves out the message to continue", "messages"
            )
        return prompt.partition(_END_MARK)[0]

    def _check_overrides(self, template: Template) -> None:
        """Refuses at start-up what every request would be refused for, or would ignore."""
        try:
            self.render(Conversation(messages=[{"role": "user", "content": "Hi"}]))
        except RequestError as error:
            if error.param == "chat_template_kwargs":
                raise ArcError(f"--default-chat-template-kwargs: {error}") from error
        if template.is_override and not template.has_rendered:
            raise ArcError("--chat-template cannot apply: this model's plugin writes its prompts itself")

    def _guard_message(self, message: dict[str, Any]) -> dict[str, Any]:
        guarded = self.tokenizer.guard(message)
        if message["role"] == "assistant":
            # Templates look for these in earlier replies, to leave old reasoning out.
            for tag in self.format.reasoning_tags or ():
                guarded["content"] = guarded["content"].replace(self.tokenizer.guard(tag), tag)
        return guarded


def _load_template(files: TokenizerFiles, checkpoint: Checkpoint, path: str | None) -> Template:
    try:
        if path is None:
            return Template(files.config, checkpoint=checkpoint)
        if not (source := Path(path).expanduser().read_text(encoding="utf-8-sig")).strip():
            raise ValueError("it is empty")
        template = Template(files.config, source, checkpoint)
        template.compile()
        return template
    except Exception as error:  # a file, its JSON or its Jinja can be at fault
        origin = f"--chat-template {path}" if path else "tokenizer_config.json: chat_template"
        raise ArcError(f"{origin} cannot be read: {error}") from error
