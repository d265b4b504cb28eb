"""A byte-level tokenizer and a chat template in the manner of Qwen3, small enough for a vocabulary of 512."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from tokenizers.processors import TemplateProcessing

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# No merge leads to these, so they appear only where a test names them.
WORDS = ["ok", "ĠE", "ND", "!x"]

TEMPLATE = """\
{{ bos_token }}
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.role == 'tool' %}<tool_response>{{ message.content }}</tool_response>
{%- elif message.role == 'assistant' %}{{ message.content.split('</think>')[-1] }}
{%- else %}{{ message.content }}
{%- endif %}
{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif opened %}<think>{% endif %}
{% endif %}"""


def build():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(SPECIAL + alphabet + WORDS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    return tokenizer


TOKENIZER = build()
BOS, TURN, EOS = 0, 1, 2


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def word(text):
    return TOKENIZER.token_to_id(text.replace(" ", "Ġ"))


def text_of(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=False)


def save(folder):
    TOKENIZER.save(str(folder / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "bos_token": SPECIAL[BOS], "eos_token": {"content": SPECIAL[EOS]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
