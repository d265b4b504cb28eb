"""A model's files, in a folder or on the hub. Nothing here imports torch."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from arc.types.errors import ArcError
from arc.weights.adapter import CONFIG_FILE as ADAPTER_CONFIG
from arc.weights.adapter import Adapter, open_base
from arc.weights.end_tokens import config_end_tokens, tokenizer_end_tokens
from arc.weights.generation import GenerationDefaults
from arc.weights.repository import MissingFile, Repository
from arc.weights.shard import read_headers

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
MODELOPT_FILE = "hf_quant_config.json"
# Where old GPTQ and AWQ tools have noted a format that config.json is silent about.
QUANTISATION_FILES = ("quantize_config.json", "quant_config.json")
OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.safetensors")
TEMPLATES_FOLDER = "additional_chat_templates"
PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    model: Repository
    tokenizer: Repository  # the same, unless --tokenizer names another
    config: dict[str, Any]  # with --hf-overrides laid over it
    quantisation_files: tuple[str, ...]  # looked for only if the config has no `quantization_config`
    adapters: tuple[Adapter, ...] = ()

    @classmethod
    def open(
        cls,
        model_id: str,
        revision: str | None = None,
        tokenizer: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> "Checkpoint":
        """Reads the config, of the base if this is an adapter. Weights are fetched only by `weight_files`."""
        model = _open_model_or_adapter(model_id, revision)
        checkpoint = (cls._read_adapter if model.has(ADAPTER_CONFIG) else cls._read)(model, overrides)
        if tokenizer in (None, model_id):
            return checkpoint
        return replace(checkpoint, tokenizer=Repository.open(str(tokenizer), None, "tokenizer.json"))

    @classmethod
    def open_local(
        cls, model_id: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None
    ) -> "Checkpoint | None":
        """Like `open`, without the network: None for a hub model whose config is not cached."""
        model = Repository.open_local(model_id, revision)
        if model and model.commit is None:
            return cls.open(model_id, overrides=overrides)
        return cls._read(model, overrides) if model and (model.folder / "config.json").is_file() else None

    @classmethod
    def _read(cls, model: Repository, overrides: Mapping[str, Any] | None) -> "Checkpoint":
        config = _merged(_with_quantisation(model, model.read("config.json")), overrides or {})
        found = () if config.get("quantization_config") else tuple(filter(model.has, QUANTISATION_FILES))
        return cls(model=model, tokenizer=model, config=config, quantisation_files=found)

    @classmethod
    def _read_adapter(cls, files: Repository, overrides: Mapping[str, Any] | None) -> "Checkpoint":
        """The adapter on the model beside it, or else on the one that it names. Its own tokenizer wins."""
        adapter = Adapter.read("", files)
        # Some tools save the base's config.json with an adapter, but not its weights.
        holds_base = files.has("config.json") and (files.has(SINGLE_FILE) or files.has(INDEX_FILE))
        base = files if holds_base else open_base(files)
        tokenizer = files if files.has("tokenizer.json") else base
        return replace(cls._read(base, overrides), tokenizer=tokenizer, adapters=(adapter,))

    @property
    def own_adapter(self) -> Adapter | None:
        """The adapter that was named as the model. A request gets it unless it asks for another."""
        return next((adapter for adapter in self.adapters if not adapter.name), None)

    def reopen(self) -> "Checkpoint":
        """Finds this machine's copy of the same files."""
        model = self.model.reopen("config.json")
        tokenizer = model if self.tokenizer == self.model else self.tokenizer.reopen("tokenizer.json")
        adapters = tuple(adapter.reopen() for adapter in self.adapters)
        return replace(self, model=model, tokenizer=tokenizer, adapters=adapters)

    @property
    def model_id(self) -> str:
        return self.model.name

    @property
    def folder(self) -> Path:
        return self.model.folder

    @property
    def commit(self) -> str | None:
        return self.model.commit

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of the config: all of it, unless the model is multimodal."""
        text = self.config.get("text_config")
        return text if isinstance(text, dict) else self.config

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.model.read("generation_config.json")

    @cached_property
    def generation_defaults(self) -> GenerationDefaults:
        return GenerationDefaults.read(self.generation_config)

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The end tokens that any file names: chat models often have their end-of-turn token in only one."""
        text = self.text_config
        ids = config_end_tokens("generation_config.json", self.generation_config)
        ids += config_end_tokens("config.json", self.config) + config_end_tokens("config.json", text)
        size = text.get("vocab_size")
        ids += [
            each for each in tokenizer_end_tokens(self.tokenizer) if not isinstance(size, int) or each < size
        ]
        return tuple(dict.fromkeys(ids))

    def file(self, name: str) -> Path | None:
        """One small file, or None if the model has none. --tokenizer has the say over a tokenizer's files."""
        return self._repository(name).file(name)

    def files(self, folder: str) -> list[Path]:
        """The files of a subfolder, such as additional_chat_templates."""
        return self._repository(folder).files(folder)

    def tokenizer_files(self) -> list[Path]:
        return [*filter(None, map(self.file, TOKENIZER_FILES)), *self.files(TEMPLATES_FOLDER)]

    def weight_names(self) -> list[str]:
        """The safetensors files that the index names, and no others."""
        if self.model.has(SINGLE_FILE) or (index := self.model.file(INDEX_FILE)) is None:
            return [SINGLE_FILE]
        weight_map = self.model.read(INDEX_FILE).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise ArcError(f"{index} has no weight_map")
        for name in weight_map.values():
            if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
                raise ArcError(f"{index} names {name!r}, which is not a file of this model")
        return sorted(set(weight_map.values()))

    def weight_files(self) -> list[Path]:
        """The weights, downloaded if need be. Only then does the cache's branch move to this commit."""
        names, fetch = self.weight_names(), self.model.file
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            # Ctrl-C reaches only the main thread, so a lone file is fetched there.
            paths = list(pool.map(fetch, names)) if len(names) > 1 else [fetch(names[0])]
        if None in paths:
            raise ArcError(self._lacking(names[paths.index(None)]))
        adapters = (adapter.repository for adapter in self.adapters if adapter.repository)
        for repository in {self.model, self.tokenizer, *adapters}:
            if repository.is_ahead_of_cache:
                self.file("generation_config.json")
                self.tokenizer_files()
                repository.keep()
        return [path for path in paths if path]

    def check_weights(self) -> str | None:
        """Refuses weights that could not be loaded, downloading none. Returns a warning if it cannot tell."""
        names = self.weight_names()
        if self.commit and not self.model.offline:
            if names == [SINGLE_FILE] and not self.model.has(SINGLE_FILE):
                raise ArcError(self._lacking(SINGLE_FILE))
        elif missing := [name for name in names if not self.model.has(name)]:
            if self.commit or not any(any(self.folder.glob(pattern)) for pattern in OTHER_WEIGHTS):
                return self._lacking(missing[0])  # a config alone, to plan with
            raise ArcError(self._lacking(missing[0]))
        else:
            read_headers(self.folder / name for name in names)
        return None

    def _lacking(self, name: str) -> str:
        if self.model.offline:
            return f"{name} of {self.model_id} is not in the cache, and {self.model.offline}"
        if name != SINGLE_FILE:
            return f"{self.model_id} lacks {name}, which {INDEX_FILE} names"
        return (
            f"{self.model_id} has neither {SINGLE_FILE} nor {INDEX_FILE}; Arc reads only safetensors. "
            "To run on random weights, pass --dummy-weights"
        )

    def _repository(self, name: str) -> Repository:
        return (
            self.tokenizer if name.partition("/")[0] in (*TOKENIZER_FILES, TEMPLATES_FOLDER) else self.model
        )


def _open_model_or_adapter(name: str, revision: str | None) -> Repository:
    try:
        return Repository.open(name, revision, "config.json")
    except MissingFile as no_model:
        try:
            return Repository.open(name, revision, ADAPTER_CONFIG)
        except MissingFile:
            raise no_model from None


def _with_quantisation(model: Repository, config: dict[str, Any]) -> dict[str, Any]:
    """Moves a `quantization_config` from where some tools put it to the top of the config."""
    if config.get("quantization_config"):
        return config
    text = config.get("text_config")
    if isinstance(text, dict) and text.get("quantization_config"):
        return config | {"quantization_config": text["quantization_config"]}
    if model.has(MODELOPT_FILE):
        if not isinstance(settings := model.read(MODELOPT_FILE).get("quantization"), dict):
            raise ArcError(f"the {MODELOPT_FILE} of {model.name} has no object named quantization")
        return config | {"quantization_config": settings | {"quant_method": "modelopt"}}
    return config


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lays `overrides` over `base` as a JSON merge patch: objects are merged, and null removes a key."""
    merged = dict(base)
    for key, value in overrides.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value)
        else:
            merged[key] = value
    return merged
