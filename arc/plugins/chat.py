"""The public parts of a family's chat format. It does not import torch."""

from arc.chat.calls.json_calls import JsonCalls
from arc.chat.calls.json_text import MalformedJson, copy_value, repaired
from arc.chat.calls.parameters import (
    Items,
    Signature,
    raw_string,
    shapes,
    signature_rules,
    signatures,
    value_types,
)
from arc.chat.format import ChatFormat, Conversation, ToolSyntax, ToolUse
from arc.chat.generic import generic_format, render_with_calls, with_reasoning
from arc.chat.grammar import json_rule
from arc.chat.reader import Parse, Reader, Reply
from arc.chat.template import Template, developer_as_system
