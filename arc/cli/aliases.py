"""vLLM's options, each with what it means here. The manual's table is generated from `ALIASES`."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

VALUE = "{}"  # in `words`, stands for the value that was given
_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "": 1}


class CannotHonour(Exception):
    """The message says what to use instead."""


@dataclass(frozen=True)
class Means:
    """It is another spelling of these words of Arc's."""

    words: str
    note: str = ""
    convert: Callable[[str], list[str]] | None = None  # gives the words; `words` is then for the manual

    def apply(self, value: str) -> list[str]:
        if self.convert:
            return self.convert(value)
        return [word.replace(VALUE, value) for word in self.words.split()]


@dataclass(frozen=True)
class Unneeded:
    """It is accepted, and does nothing."""

    reason: str


@dataclass(frozen=True)
class Refused:
    instead: str


Meaning = Means | Unneeded | Refused


@dataclass(frozen=True)
class Alias:
    names: str  # its spellings, with spaces between
    meaning: Meaning
    takes_value: bool = True
    takes_several: bool = False  # every word up to the next option is a value
    by_value: Mapping[str, Meaning] = field(default_factory=dict)  # keys are values, with spaces between

    def meaning_of(self, value: str) -> Meaning:
        return next((each for values, each in self.by_value.items() if value in values.split()), self.meaning)


def _switch(names: str, meaning: Meaning) -> Alias:
    return Alias(names, meaning, takes_value=False)


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?)([kmgKMG]?)", text.strip())):
        raise CannotHonour("give a number, such as 32768, 32K (of 1024) or 32k (of 1000)")
    return int(Decimal(found[1]) * _SUFFIXES[found[2]])


def _sized(option: str, note: str = "", unit: int = 1) -> Means:
    return Means(option, note, lambda text: [f"{option}={_size(text) // unit}"])


def _speculation(text: str) -> list[str]:
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError):
        raise CannotHonour("give a JSON object, or use --draft and --mtp-depth") from None
    method, model = str(config.pop("method", "")), config.pop("model", None)
    draft = "mtp" if method.endswith("mtp") else "ngram" if method == "ngram" else model
    if draft is None or (draft is model and method not in ("", "draft_model", "dflash", "dspark")):
        raise CannotHonour("the methods are ngram, mtp, dflash, dspark and a draft model; see --draft")
    depth = config.pop("num_speculative_tokens", None)
    if others := config.keys() - {"prompt_lookup_max", "prompt_lookup_min"}:
        raise CannotHonour(f"leave out {', '.join(sorted(map(str, others)))}")
    return [f"--draft={draft}", *([] if depth is None else [f"--mtp-depth={depth}"])]


def _lora_module(text: str) -> list[str]:
    if not text.lstrip().startswith("{"):
        return [f"--lora={text}"]
    try:
        module = json.loads(text)
        return [f"--lora={module['name']}={module['path']}"]
    except (ValueError, KeyError):
        raise CannotHonour("give NAME=PATH, or a JSON object with a name and a path") from None


_FROM_TEMPLATE = Unneeded("the model's plugin reads tool calls and reasoning, as its template writes them")
_TEXT_ONLY = Unneeded("Arc loads only the language model, and refuses images")
_OWN_KERNELS = Unneeded("Arc has one set of kernels, and captures its CUDA graphs itself")
_LOGS = Unneeded("Arc logs one line for each request, and bodies only with --log-prompts")
_ONE = {"1": Unneeded("that is the default")}

ALIASES = (
    Alias("--model", Means("--model-id={}", "or the first argument")),
    Alias("--tensor-parallel-size -tp", Means("--tp={}")),
    Alias(
        "--max-model-len",
        _sized("--max-seq-len", "`32k` is 32,000 and `32K` is 32,768"),
        by_value={"auto -1": Unneeded("by default the limit is the model's, or what the cache holds")},
    ),
    Alias("--max-num-seqs", Means("--max-seqs={}")),
    Alias("--max-num-batched-tokens", _sized("--max-step-tokens", "see also `--max-mixed-tokens`")),
    Alias("--gpu-memory-utilization", Means("--pa-memory-fraction={}")),
    Alias("--kv-cache-memory-bytes", _sized("--pa-memory-mb", "rounded down", unit=1 << 20)),
    Alias("--block-size", Means("--pa-block-size={}")),
    Alias(
        "--kv-cache-dtype",
        Refused("choose a --pa-cache-type: auto, f8e4m3, or one of the turboquant types"),
        by_value={
            "auto": Means("--pa-cache-type=auto", "vLLM's default, but **not** Arc's on a GPU"),
            "fp8 fp8_e4m3": Means("--pa-cache-type=f8e4m3"),
        },
    ),
    Alias(
        "--dtype",
        Means("--dtype={}"),
        by_value={"half": Means("--dtype=float16"), "float": Means("--dtype=float32")},
    ),
    Alias(
        "--quantization -q",
        Unneeded("the checkpoint's config says how its weights are stored"),
        by_value={
            "fp8": Means("--quantize=fp8"),
            "bitsandbytes gguf torchao experts_int8": Refused(
                "use --quantize fp8, or a quantised checkpoint"
            ),
        },
    ),
    Alias(
        "--load-format",
        Refused("Arc reads only safetensors"),
        by_value={
            "dummy": Means("--dummy-weights"),
            "auto safetensors fastsafetensors": Unneeded("Arc always reads safetensors"),
        },
    ),
    Alias(
        "--speculative-config",
        Means(
            "--draft --mtp-depth",
            "for ngram, MTP, a block drafter or a draft model; Arc has its own lookup lengths",
            _speculation,
        ),
    ),
    Alias("--lora-modules", Means("--lora", "each is NAME=PATH, or JSON", _lora_module), takes_several=True),
    _switch("--enable-lora", Unneeded("--lora is enough")),
    Alias("--max-lora-rank --max-cpu-loras", Unneeded("memory is sized by the adapters that are given")),
    _switch("--enforce-eager", Means("--set-flag=ARC_CUDA_GRAPHS=0", "not Arc's eager cache")),
    _switch("--no-async-scheduling", Means("--set-flag=ARC_OVERLAP=0")),
    _switch("--no-enable-prefix-caching", Means("--prefix-cache-n=0")),
    _switch("--enable-auto-tool-choice", _FROM_TEMPLATE),
    Alias("--tool-call-parser --reasoning-parser", _FROM_TEMPLATE),
    _switch("--enable-reasoning", _FROM_TEMPLATE),
    _switch("--trust-remote-code --no-trust-remote-code", Unneeded("Arc never runs a checkpoint's code")),
    _switch(
        "--enable-prefix-caching --enable-chunked-prefill --async-scheduling --no-enforce-eager "
        "--enable-prompt-tokens-details --enable-request-id-headers",
        Unneeded("that is the default"),
    ),
    _switch("--enable-expert-parallel", Unneeded("--tp divides the experts among the GPUs")),
    _switch("--language-model-only", _TEXT_ONLY),
    Alias("--limit-mm-per-prompt --mm-encoder-tp-mode --mm-processor-cache-type", _TEXT_ONLY),
    Alias("--attention-backend --compilation-config -cc --max-seq-len-to-capture", _OWN_KERNELS),
    _switch("--disable-custom-all-reduce", _OWN_KERNELS),
    _switch(
        "--disable-log-requests --no-enable-log-requests --disable-log-stats --disable-uvicorn-access-log",
        _LOGS,
    ),
    Alias("--uvicorn-log-level", _LOGS),
    Alias("--swap-space", Unneeded("only --pa-host-memory-mb gives Arc host memory to swap to")),
    Alias("--guided-decoding-backend", Unneeded("llguidance enforces every schema")),
    Alias("--tokenizer-mode --config-format", Unneeded("Arc reads tokenizer.json and config.json")),
    Alias(
        "--chat-template-content-format", Unneeded("a template is always given a message's text as a string")
    ),
    Alias("--distributed-executor-backend", Unneeded("Arc starts its own ranks, or joins those of torchrun")),
    Alias(
        "--generation-config",
        Refused("send the sampling settings with each request"),
        by_value={"auto": Unneeded("that is the default")},
    ),
    Alias("--override-generation-config", Refused("send the sampling settings with each request")),
    Alias("--pipeline-parallel-size -pp", Refused("split the model with --tp"), by_value=_ONE),
    Alias("--data-parallel-size -dp", Refused("start a server for each GPU, behind a proxy"), by_value=_ONE),
    Alias(
        "--cpu-offload-gb",
        Refused("make the model fit with --tp, --quantize or --expert-bits"),
        by_value={"0": Unneeded("that is the default")},
    ),
    _switch("--no-enable-chunked-prefill", Refused("raise --max-step-tokens and --max-mixed-tokens")),
    Alias("--rope-scaling --rope-theta", Refused("put it in --hf-overrides")),
    Alias("--download-dir", Refused("set HF_HUB_CACHE")),
    Alias("--hf-token", Refused("set HF_TOKEN")),
    Alias("--ssl-keyfile --ssl-certfile --root-path", Refused("put a reverse proxy in front")),
    Alias(
        "--task --runner",
        Refused("Arc only generates text"),
        by_value={"auto generate": Unneeded("that is the default")},
    ),
)
