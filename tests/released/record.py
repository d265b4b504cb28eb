"""Writes `data/`. It is a record of how that was made: only the released commit may run it."""

import json
import shutil
import tempfile
from pathlib import Path

import click
import tokenizers
import torch

import arc as api
from arc.testing import checkpoints
from tests.released import support
from tests.released.support import BATCH, BENCH, DATA, ENGINE, EVAL, PROMPT, arc

CALLABLES = {
    "arc": "LLM LLM.chat LLM.chat_many LLM.complete LLM.complete_many LLM.stream LLM.status LLM.close "
    "Answer EngineOptions",
    "arc.cache.batch": "Batch.readers Batch.vectors Batch.ring",
    "arc.chat.format": "ChatFormat Conversation ToolSyntax.parse ToolSyntax.grammar",
    "arc.kernels.dispatch": "kernel_for",
    "arc.kernels.paged_vectors": "load_vectors",
    "arc.layers.attention": "Attention Attention.forward",
    "arc.layers.decoder": "Decoder Decoder.forward DecoderLayer DecoderLayer.forward",
    "arc.layers.experts": "Experts Experts.forward",
    "arc.layers.linear": "Linear Linear.forward SplitOutputs SplitInputs Head GatedMLP",
    "arc.layers.model": "CausalLM.forward CausalLM.logits CausalLM.key_balance CausalLM.stored_name "
    "CausalLM.usual_name CausalLM.ignores CausalLM.finish_dummy",
    "arc.plugins.family": "Family",
    "arc.testing.checkpoints": "write",
    "arc.testing.harness": "config_for engine_for prompts_of requests_for oracle oracle_logprobs worst_error "
    "distributions kl held_bytes",
    "arc.types.decoder": "Mlp DecoderConfig.read DecoderConfig.spec DecoderConfig.window DecoderConfig.mlp "
    "DecoderConfig.mlp_packing DecoderConfig.stream",
    "arc.types.model": "ModelSpec",
    "arc.types.ranks": "Cut",
    "arc.types.stream": "Stream Ring",
    "flags": "Flag",
}
OTHERS = {
    "arc": "ArcError",
    "arc.api": "LLM Answer ArcError EngineOptions",
    "arc.plugins": "hookimpl",
    "arc.testing.conformance": "Conformance.page_size Conformance.lengths Conformance.cache_types "
    "Conformance.can_draft Conformance.twin",
    "arc.testing.harness": "LENGTHS",
    "arc.types.model": "ModelSpec.shares_streams",
}
UNDOCUMENTED = {"ring_pin", "file_flags", "kv_ranks", "drafter"}  # parameters that only Arc itself gave

SAMPLING = {"max_tokens": 4, "max_completion_tokens": 4, "min_tokens": 4, "n": 2, "seed": 1, "model": "tiny"}
SAMPLING |= {"temperature": 1, "do_sample": True, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "user": "u"}
SAMPLING |= {"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "cache_salt": "s"}
SAMPLING |= {"logit_bias": {"70": 100}, "stop": ["never"], "stop_token_ids": [3], "ignore_eos": True}
SAMPLING |= {"return_token_ids": True, "skip_special_tokens": False}
MESSAGES = {"messages": [{"role": "user", "content": "Hi"}]}
CHAT = SAMPLING | MESSAGES | {"logprobs": True, "top_logprobs": 2, "reasoning_effort": "none"}
CHAT |= {"chat_template_kwargs": {}, "add_generation_prompt": True}
COMPLETION = SAMPLING | {"prompt": "Hi", "echo": True, "logprobs": 0}
COMPLETION |= {"add_special_tokens": False, "start_together": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = MESSAGES | {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]}
TOOLS |= {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0, "max_tokens": 200}
# Random weights finish only if they favour "}" and the end, and shun white space and the "h" of <think>.
BRIEF = {"logit_bias": {"92": 50, "256": 100} | dict.fromkeys(["71", "197", "198", "201", "220"], -100)}
THINKING = TOOLS | {"logit_bias": {"71": 100}, "max_tokens": 12}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "max_tokens": 8}
REQUESTS = [
    *(
        ("/v1/chat/completions", body | how)
        for body in (CHAT, TOOLS | BRIEF, THINKING)
        for how in ({}, STREAM)
    ),
    ("/v1/chat/completions", MESSAGES | FORMAT | BRIEF | {"temperature": 0}),
    ("/v1/completions", COMPLETION),
    ("/v1/completions", COMPLETION | STREAM),
    ("/v1/completions", {"prompt": "Hi", "model": "another"}),
    ("/v1/completions", {"prompt": "Hi", "max_tokens": -1}),
    ("/tokenize", {"prompt": "Hi"}),
    ("/tokenize", MESSAGES),
    ("/detokenize", {"tokens": [70]}),
    *((route, None) for route in ("/v1/models", "/v1/models/tiny", "/openrouter/v1/models")),
    *((route, None) for route in ("/v1/arc/status", "/health", "/metrics")),
]


def save(name, entries):
    """One entry a line."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (DATA / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def names(table):
    return [f"{module}:{name}" for module, listed in table.items() for name in listed.split()]


def record_names():
    def describe(parameter):
        facts = {key: getattr(parameter, key, None) for key in ("envvar", "is_flag", "multiple", "required")}
        facts["choices"] = list(parameter.type.choices) if isinstance(parameter.type, click.Choice) else None
        return {key: value for key, value in facts.items() if value}

    def parameters(name):
        listed = [
            each for each in support.signature(name).parameters.values() if each.name not in UNDOCUMENTED
        ]
        return {
            "positional": [each.name for each in listed if each.kind == each.POSITIONAL_OR_KEYWORD],
            "keyword": [each.name for each in listed if each.kind == each.KEYWORD_ONLY],
            "required": [
                each.name for each in listed if each.default is each.empty and each.kind != each.VAR_KEYWORD
            ],
        }

    commands = {name: support.spellings(listed) for name, listed in support.commands().items()}
    save(
        "commands.json", {name: {k: describe(v) for k, v in each.items()} for name, each in commands.items()}
    )
    save("names.json", {name: parameters(name) for name in names(CALLABLES)} | dict.fromkeys(names(OTHERS)))
    (DATA / "flags.json").write_text(arc(f"flags {ENGINE} --json"))
    (DATA / "plugins.json").write_text(arc("plugins --json"))


def record_models():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 2}
    shape |= {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "tie_word_embeddings": True}
    sizes = {3: {"vocab_size": 257, "eos_token_id": 256}, 2: {"vocab_size": 32, "head_dim": 16}}
    answers = {}
    for bits, size in sizes.items():
        with tempfile.TemporaryDirectory() as folder:
            checkpoints.write(Path(folder), "qwen3_moe", edit=lambda m: m.to(torch.bfloat16), **shape | size)
            if bits == 3:
                tokenizer.save(f"{folder}/tokenizer.json", pretty=False)
                template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant:"
                template += "{% if enable_thinking %}<think>{% endif %}"
                Path(folder, "chat_template.jinja").write_text(template)
            shutil.rmtree(DATA / f"experts-{bits}", ignore_errors=True)
            arc(f"convert experts-{bits} -m {folder} --expert-bits {bits} --device cpu")
        prompt = [token % size["vocab_size"] for token in PROMPT]
        with api.LLM(api.EngineOptions(model_id=str(DATA / f"experts-{bits}"), device="cpu")) as llm:
            answer = llm.complete(prompt, max_tokens=4, temperature=0, logprobs=0, echo=True)
        logprobs = answer.logprobs["token_logprobs"][1:]
        answers[f"experts-{bits}"] = {"prompt": prompt, "token_ids": answer.token_ids, "logprobs": logprobs}
    save("answers.json", answers)


def record_files():
    arc(f"{EVAL} --cache-types turboquant --save-logprobs logprobs.safetensors --json eval.json")
    arc(f"{BENCH} --json bench.json", "--arm", "control:", "--arm", "serial: ARC_OVERLAP=0")
    (DATA / "doctor.json").write_text(
        arc(f"doctor {ENGINE} --json", HF_HUB_CACHE="hub").replace(f"{DATA}/", "")
    )
    (DATA / "results.jsonl").unlink(missing_ok=True)
    arc(BATCH, status=(1,))
    replies = {}
    with support.server() as port:
        for index, (route, body) in enumerate(REQUESTS):
            status, found = support.ask(port, route, body)
            found = sorted(name for name in found if "top_logprobs[]." not in name or "chat" in route)
            replies[f"{index} {route}"] = {"route": route, "body": body, "status": status, "names": found}
    save("http.json", replies)


if __name__ == "__main__":
    assert arc("--version").startswith("arc 9b3498e")
    record_models()
    record_names()
    record_files()
