"""A checkpoint's tokenizer and chat format, loaded together."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from arc.chat.format import ChatFormat, Conversation
from arc.chat.template import Template
from arc.chat.tokenizer import Tokenizer
from arc.types.errors import ArcError
from arc.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    format: ChatFormat

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, choose_format: Callable[[Template], ChatFormat], vocab_size: int
    ) -> "Codec | None":
        """Reads the checkpoint's tokenizer and template. None if it has no tokenizer.json."""

        def read(name: str) -> str | None:
            path = checkpoint.file(name)
            return path.read_text(encoding="utf-8-sig") if path else None

        try:
            if (source := read("tokenizer.json")) is None:
                return None
            template = Template(
                json.loads(read("tokenizer_config.json") or "{}"), read("chat_template.jinja")
            )
        except (OSError, ValueError, KeyError, AttributeError) as error:
            raise ArcError(f"the tokenizer files of {checkpoint.model_id} cannot be read: {error}") from error
        chat_format = choose_format(template)
        tokenizer = Tokenizer(source, vocab_size, checkpoint.eos_token_ids, chat_format.control_tokens)
        return cls(tokenizer, chat_format)

    def render(self, conversation: Conversation) -> str:
        """The prompt, in which only the format's own control tokens will be encoded as such."""
        guard = self.tokenizer.guard
        return self.format.render(
            replace(
                conversation,
                messages=[self._guard_message(message) for message in conversation.messages],
                tools=guard(conversation.tools),
                options=guard(conversation.options),
                response_schema=guard(conversation.response_schema),
            )
        )

    def _guard_message(self, message: dict[str, Any]) -> dict[str, Any]:
        guarded = self.tokenizer.guard(message)
        if message["role"] == "assistant":
            # Templates look for these in earlier replies, to leave old reasoning out.
            for tag in self.format.reasoning_tags or ():
                guarded["content"] = guarded["content"].replace(self.tokenizer.guard(tag), tag)
        return guarded
