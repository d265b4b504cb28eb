"""A tokenizer is all of its files: each layout gives the ids, text and prompts of transformers."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from arc.chat.codec import Codec
from arc.chat.format import ChatFormat, Conversation
from arc.chat.generic import generic_format
from arc.chat.text import TextStream
from arc.types.errors import ArcError
from arc.weights.checkpoint import Checkpoint
from tests.chat import histories, tiny_tokenizer

NEXT = tiny_tokenizer.TOKENIZER.get_vocab_size()
TEXT = "a <new> b<pad>c <|im_end|> <think> <extra>"
NAMES = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ sep_token }}|{{ image_token }}|{{ documents }}"
HI = [{"role": "user", "content": "Hi"}]


def write(folder, config, files=()):
    files = {"config.json": {}, "tokenizer.json": tiny_tokenizer.TOKENIZER.to_str(), **dict(files)}
    files["tokenizer_config.json"] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": NAMES,
        **config,
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def load(folder, *overrides, choose_format=generic_format):
    return Codec.load(Checkpoint.open(str(folder)), choose_format, 512, *overrides)


def decoder(number, content, **flags):
    return {"added_tokens_decoder": {str(number): {"content": content, "special": False, **flags}}}


@pytest.mark.parametrize(
    "config, files",
    [
        (decoder(NEXT, "<new>", lstrip=True), {}),
        (decoder(2, "<|im_end|>", special=True, rstrip=True), {}),
        ({}, {"added_tokens.json": {"<extra>": NEXT + 1, "<new>": NEXT}}),
        ({"eos_token": "<|endoftext|>"}, {"special_tokens_map.json": {"eos_token": "<|im_end|>"}}),
        (
            {},
            {
                "special_tokens_map.json": {
                    "pad_token": {"content": "<pad>"},
                    "additional_special_tokens": ["<new>"],
                }
            },
        ),
        (decoder(NEXT, "<new>"), {"special_tokens_map.json": {"pad_token": "<pad>"}}),
        ({"pad_token": "<pad>", "sep_token": "<new>", "additional_special_tokens": ["<extra>"]}, {}),
        ({"extra_special_tokens": {"image_token": "<new>"}}, {}),
        ({"image_token": "<new>", "extra_special_tokens": ["<extra>"]}, {}),
        ({"add_bos_token": False, "add_eos_token": True, "eos_token": "<|im_end|>"}, {}),
        ({}, {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tool_calls"}),
        (
            {
                "chat_template": [
                    {"name": "default", "template": "a"},
                    {"name": "tool_use", "template": "tool_calls"},
                ]
            },
            {},
        ),
    ],
)
def test_each_layout_matches_transformers(tmp_path, config, files):
    codec, oracle = load(write(tmp_path, config, files)), AutoTokenizer.from_pretrained(tmp_path)
    tokens = codec.tokenizer.encode(TEXT, add_special_tokens=True)
    assert tokens == oracle.encode(TEXT)
    stream = TextStream(codec.tokenizer.visible_pieces)
    assert "".join(map(stream.push, tokens)) == oracle.decode(tokens, skip_special_tokens=True)
    for tools in (None, histories.TOOLS):
        prompt = codec.render(Conversation(messages=HI, tools=tools or []))
        assert prompt == oracle.apply_chat_template(HI, tools, tokenize=False)


@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_config_says_where_the_first_space_goes(tmp_path, config):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    old = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    steps = tokenizers.normalizers
    old.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    old.add_special_tokens(pieces[:3])
    write(tmp_path, {"tokenizer_class": "LlamaTokenizer", **config}, {"tokenizer.json": old.to_str()})
    ours, oracle = load(tmp_path).tokenizer, AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a</s>a é", " a", "<s>a"):
        assert ours.encode(text, add_special_tokens=False) == oracle.encode(text, add_special_tokens=False)
    stream = TextStream(ours.visible_pieces, strip_space=ours.strips_space)
    assert "".join(map(stream.push, [1, 5, 5])) == oracle.decode([1, 5, 5], skip_special_tokens=True)


def test_a_dozen_histories_match_transformers(tmp_path):
    tiny_tokenizer.save(write(tmp_path, {}))
    config = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"eos_token": "<|im_end|>"}
    assert histories.differences(write(tmp_path, config)) == []


@pytest.mark.parametrize(
    "config, files, message",
    [
        (
            decoder(2, "<renamed>"),
            {},
            "tokenizer_config.json: added_tokens_decoder gives '<renamed>' the id 2",
        ),
        ({}, {"added_tokens.json": {"<new>": 500}}, "added_tokens.json gives '<new>' the id 500"),
        ({}, {"added_tokens.json": "{"}, "added_tokens.json"),
        ({"chat_template": [{}]}, {}, "tokenizer_config.json: chat_template"),
    ],
)
def test_files_that_disagree_are_refused_by_name(tmp_path, config, files, message):
    with pytest.raises(ArcError, match=message):
        load(write(tmp_path, config, files))


def test_overrides_replace_the_templates_and_lie_under_a_requests_options(tmp_path):
    files = {
        "mine.jinja": "{{ a }}{{ b }}{{ eos_token }}",
        "additional_chat_templates/tool_use.jinja": "tool_calls",
    }
    write(tmp_path, {"eos_token": "<|im_end|>"}, files)
    codec = load(tmp_path, str(tmp_path / "mine.jinja"), {"a": 1, "b": 2})
    assert codec.render(Conversation(messages=HI, tools=histories.TOOLS, options={"b": 3})) == "13<|im_end|>"


@pytest.mark.parametrize("source", [None, " ", "{% broken"])
def test_a_bad_template_is_refused_at_start_up(tmp_path, source):
    write(tmp_path, {}, {"mine.jinja": source} if source else {})
    with pytest.raises(ArcError, match=r"--chat-template .* cannot be read"):
        load(tmp_path, str(tmp_path / "mine.jinja"))


def test_an_override_that_cannot_apply_is_refused_at_start_up(tmp_path):
    write(tmp_path, {}, {"mine.jinja": "x"})
    with pytest.raises(ArcError, match=r"--default-chat-template-kwargs: .* cannot set messages"):
        load(tmp_path, None, {"messages": []})
    with pytest.raises(ArcError, match="--chat-template cannot apply"):
        load(
            tmp_path, str(tmp_path / "mine.jinja"), choose_format=lambda _: ChatFormat(summary="", render=str)
        )
