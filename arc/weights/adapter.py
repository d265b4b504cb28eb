"""A LoRA adapter's files, as PEFT saves them. Nothing here imports torch."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from arc.types.errors import ArcError
from arc.weights.repository import Repository, hash_file
from arc.weights.shard import StoredTensor, read_header

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
MAX_RANK = 256
MERGE = "merge the adapter into its base with PEFT's merge_and_unload(), and serve the result"

# The keys of a config that, if set, ask for more than x @ A.T @ B.T.
UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules",
    "target_parameters": "LoRA on experts or other bare parameters",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "a bias on B",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
# Those that bear only on training, or on which tensors the file holds.
INERT = (
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "loftq_config",
    "lora_dropout", "megatron_config", "megatron_core", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "target_modules", "task_type",
)  # fmt: skip
# The others, such as PiSSA, OLoRA and LoftQ, also change the base's weights.
PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal")

_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_NOT_PROJECTIONS = {
    r"lora_embedding_|\bembed_tokens|\blm_head\.": "an adapter on the embeddings or the head",
    r"\.experts\.": "an adapter on experts",
    r"lora_magnitude_vector": "DoRA",
}

Rank = Annotated[int, msgspec.Meta(ge=1)]


class _Config(msgspec.Struct):
    """What is read of adapter_config.json, with PEFT's defaults."""

    peft_type: str
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    bias: str = "none"
    init_lora_weights: bool | str | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


class LoraPair(NamedTuple):
    """One module's update, which is scale * B @ A."""

    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    name: str  # by which a request asks for it; "" for the one that -m names, which is the default
    repository: Repository | None  # None for a dummy, which has random values on every dense projection
    digest: str  # of all that it computes
    max_rank: int
    parameters: int = 0  # unknown for a dummy
    notices: tuple[str, ...] = ()

    @classmethod
    def open(cls, name: str, path: str) -> "Adapter":
        """The adapter in a folder, or on the hub."""
        return cls.read(name, Repository.open(path, None, CONFIG_FILE))

    @classmethod
    def read(cls, name: str, repository: Repository) -> "Adapter":
        """Fetches and checks both files. Only the model can tell whether the modules are its own."""
        pairs, config = _read_pairs(repository), repository.read(CONFIG_FILE)
        scales = {module: pair.scale for module, pair in pairs.items()}
        contents = json.dumps([hash_file(_weights_file(repository)), scales], sort_keys=True)
        known = {*_Config.__struct_fields__, *INERT}
        return cls(
            name=name,
            repository=repository,
            digest=hashlib.sha256(contents.encode()).hexdigest(),
            max_rank=max(pair.rank for pair in pairs.values()),
            parameters=sum(math.prod(each.shape) for pair in pairs.values() for each in (pair.a, pair.b)),
            notices=tuple(
                f"the {CONFIG_FILE} of {repository.name} sets {key}, which Arc does not know, and ignores"
                for key, value in config.items()
                if value and key not in known
            ),
        )

    @classmethod
    def dummy(cls, name: str, rank: int) -> "Adapter":
        return cls(name=name, repository=None, digest=f"{name} of rank {rank}", max_rank=rank)

    @property
    def source(self) -> str:
        return self.repository.name if self.repository else "random values"

    def pairs(self) -> dict[str, LoraPair]:
        """Its updates, by transformers' names for the modules."""
        assert self.repository
        return _read_pairs(self.repository)

    def reopen(self) -> "Adapter":
        """Finds this machine's copy of the same files."""
        return replace(self, repository=self.repository.reopen(CONFIG_FILE)) if self.repository else self


def open_base(adapter: Repository) -> Repository:
    """The model that an adapter says it was trained on."""
    config = adapter.read(CONFIG_FILE)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    advice = f"name the base yourself, as in -m BASE --lora NAME={adapter.name}"
    if not name or not isinstance(name, str):
        raise ArcError(f"the {CONFIG_FILE} of {adapter.name} has no base_model_name_or_path: {advice}")
    try:
        base = Repository.open(name, str(revision) if revision else None, "config.json")
    except ArcError as error:
        raise ArcError(f"{adapter.name} is an adapter whose base cannot be had ({error}): {advice}") from None
    if base.folder != adapter.folder and base.has(CONFIG_FILE):
        raise ArcError(f"the base of {adapter.name}, {name}, has an adapter too: {MERGE}")
    return base


def _by_pattern(values: Mapping[str, float], module: str, default: float) -> float:
    """The value of the first key, a regular expression, that matches the module's name or its last parts."""
    return next((value for key, value in values.items() if re.match(rf"(.*\.)?({key})$", module)), default)


def _refusal(repository: Repository, what: str) -> ArcError:
    return ArcError(f"{repository.name} has {what}, which Arc cannot apply: {MERGE}")


def _read_config(repository: Repository) -> _Config:
    raw: dict[str, Any] = {key: v for key, v in repository.read(CONFIG_FILE).items() if v is not None}
    try:
        config = msgspec.convert(raw, _Config)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            _by_pattern({pattern: 0}, "", 0)
    except (msgspec.ValidationError, re.error) as error:
        raise ArcError(f"cannot read the {CONFIG_FILE} of {repository.name}: {error}") from None
    if config.peft_type != "LORA":
        raise _refusal(repository, f"the peft_type {config.peft_type}")
    for key, what in UNSUPPORTED.items():
        if raw.get(key):
            raise _refusal(repository, f"{what} ({key} is {json.dumps(raw[key])})")
    if config.bias != "none":
        raise _refusal(repository, f"trained biases (bias is {config.bias})")
    if config.init_lora_weights not in PLAIN_INITS:
        raise _refusal(
            repository, f"a start that alters the base (init_lora_weights is {raw['init_lora_weights']})"
        )
    return config


def _weights_file(repository: Repository) -> Path:
    if (path := repository.file(WEIGHTS_FILE)) is None:
        raise ArcError(f"{repository.name} has no {WEIGHTS_FILE}; Arc reads only safetensors")
    return path


def _read_pairs(repository: Repository) -> dict[str, LoraPair]:
    config = _read_config(repository)
    modules: dict[str, dict[str, StoredTensor]] = {}
    for tensor in read_header(_weights_file(repository)):
        for pattern, what in _NOT_PROJECTIONS.items():
            if re.search(pattern, tensor.name):
                raise _refusal(repository, f"{what} ({tensor.name})")
        match = _TENSOR.fullmatch(tensor.name)
        if (
            not match
            or modules.setdefault(match["module"], {}).setdefault(match["side"], tensor) is not tensor
        ):
            raise _refusal(repository, f"a tensor beside its A and B matrices ({tensor.name})")
    if not modules:
        raise ArcError(f"the {WEIGHTS_FILE} of {repository.name} holds no tensors")
    return {module: _pair(repository, config, module, sides) for module, sides in modules.items()}


def _pair(repository: Repository, config: _Config, module: str, sides: dict[str, StoredTensor]) -> LoraPair:
    rank, scale = config.rank(module), config.scale(module)
    for side, axis in (("A", 0), ("B", 1)):
        if (tensor := sides.get(side)) is None:
            raise ArcError(f"{repository.name} lacks {module}.lora_{side}.weight")
        if len(tensor.shape) != 2 or tensor.shape[axis] != rank:
            raise ArcError(
                f"{repository.name} does not match its {CONFIG_FILE}: {tensor.name} has shape "
                f"{list(tensor.shape)}, and the rank is {rank}"
            )
        if tensor.dtype not in ("F64", "F32", "F16", "BF16"):
            raise _refusal(repository, f"a tensor stored as {tensor.dtype} ({tensor.name})")
    if rank > MAX_RANK:
        raise _refusal(repository, f"a rank above {MAX_RANK} ({rank}, on {module})")
    return LoraPair(sides["A"], sides["B"], scale)
