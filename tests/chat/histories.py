"""Compares Arc's prompts with transformers' over a dozen histories.

`python -m tests.chat.histories FOLDER` does so for every template under a folder, on SmolLM2's tokenizer.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import msgspec

from arc.chat.codec import Codec
from arc.chat.format import Conversation
from arc.chat.generic import generic_format
from arc.server.openai import wire
from arc.server.openai.conversation import conversation
from arc.weights.checkpoint import Checkpoint


def say(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def calls(*arguments, **fields):
    made = [
        {"id": f"c{at}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for at, each in enumerate(arguments)
    ]
    return say("assistant", tool_calls=made, **fields)


def result(content, at=0):
    return say("tool", content, tool_call_id=f"c{at}")


PROPERTIES = {"city": {"type": "string", "description": "Où <b>?"}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks up", "parameters": PARAMETERS}}
]
SYSTEM, ASK = say("system", "Be brief. "), say("user", "Weather in Zürich?")
THOUGHT = say("assistant", "Mild.", reasoning_content="It is May.\n")
NESTED = {"city": 'a "b"\n', "days": 2, "more": {"list": [1.5, None, True]}}
HISTORIES = [
    {"messages": [ASK]},
    {"messages": [SYSTEM, say("user", "  🫠 龜 a <\n\n")]},
    {"messages": [ASK, say("assistant", "Mild."), say("user", ""), say("user", "And Bern?")]},
    {"messages": [SYSTEM, ASK, THOUGHT, ASK], "options": {"enable_thinking": True}},
    {"messages": [ASK, THOUGHT, ASK], "options": {"enable_thinking": False}},
    {"messages": [ASK, THOUGHT], "add_generation_prompt": False},
    {"messages": [ASK, say("assistant", "<think>\nHm.\n</think>\n\nMild."), ASK]},
    {"messages": [SYSTEM, ASK], "tools": TOOLS},
    {"messages": [ASK, calls({"city": "Bern"}), result('{"c": 12}')], "tools": TOOLS},
    {"messages": [ASK, calls(NESTED, {}, content="Both."), result("12"), result("", 1)], "tools": TOOLS},
    {"messages": [ASK, calls({}, reasoning_content="Ask."), result("12"), THOUGHT, ASK], "tools": TOOLS},
    {"messages": [SYSTEM, ASK, calls(NESTED), result("12"), say("user", "Thanks")], "tools": TOOLS},
]


def differences(folder, choose_format=generic_format):
    """The numbers of the histories whose token ids are not those of transformers."""
    from transformers import AutoTokenizer

    oracle = AutoTokenizer.from_pretrained(folder)
    codec = Codec.load(Checkpoint.open(str(folder)), choose_format, len(oracle))
    different = []
    for number, history in enumerate(HISTORIES):
        asked = Conversation(**history)
        fields = {
            "messages": asked.messages,
            "tools": asked.tools,
            "add_generation_prompt": asked.add_generation_prompt,
        }
        body = msgspec.convert(fields | {"chat_template_kwargs": asked.options}, wire.ChatBody)
        ours = codec.tokenizer.encode(codec.render(conversation(body)), add_special_tokens=False)
        theirs = oracle.apply_chat_template(
            asked.messages,
            asked.tools or None,
            add_generation_prompt=asked.add_generation_prompt,
            **asked.options,
        )
        if ours != theirs["input_ids"]:
            different.append(number)
    return different


def with_template(folder, template, base):
    """Saves the base tokenizer with this template, whose tags become tokens as its own tokenizer has them."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|tool_response)>", template))))
    tokenizer.add_tokens(sorted(set(re.findall(r'<\|[\w"]+\|?>|<\w+\|>', template))), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    (Path(folder) / "config.json").write_text("{}")
    return folder


if __name__ == "__main__":
    root, failed = Path(sys.argv[1]), False
    templates = {path: path.read_text() for path in root.rglob("*.jinja")}
    templates |= {
        path: json.loads(path.read_text()).get("chat_template")
        for path in root.rglob("tokenizer_config.json")
    }
    for path, source in sorted(templates.items()):
        if isinstance(source, str):
            with tempfile.TemporaryDirectory() as scratch:
                different = differences(with_template(scratch, source, "HuggingFaceTB/SmolLM2-135M-Instruct"))
            print(
                f"{path.relative_to(root)}: {len(HISTORIES) - len(different)} of {len(HISTORIES)}", *different
            )
            failed |= bool(different)
    sys.exit(failed)
