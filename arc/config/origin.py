"""An origin: what an engine's answers depend on, whatever the model is called and wherever its files lie."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from arc.config.resolve import EngineConfig
from arc.system.progress import progress_bar
from arc.types.errors import ArcError
from arc.weights.repository import hash_file
from flags import CORE_FLAGS

Origin = dict[str, str]  # stored in batch results, so an existing key must keep its meaning and its spelling
_LORA = "lora:"  # and an adapter's name is the key of its digest


def origin_of(config: EngineConfig) -> Origin:
    """Identifies the model by content. Settings that change only speed or capacity are left out."""
    options, checkpoint, cache = config.options, config.checkpoint, config.cache_type
    weights = f"dummy, made on {config.device}"
    if not options.dummy_weights:
        weights = _digest(_hashes(checkpoint.weight_files()))
    if adapter := checkpoint.own_adapter:
        weights += f", with the adapter {adapter.digest[:16]}"
    chat_hashes = [hash_file(path) for path in _chat_files(config)]
    code = "" if config.expert_code in (None, "scalar") else f", in the {config.expert_code} code"
    inert = {*config.unused_flags, *(flag.name for flag in CORE_FLAGS)}
    flags = [
        each for each in config.flags.states if each.name not in inert and each.effective != each.default
    ]
    return {
        "weights": weights,
        "config": _digest([checkpoint.config, checkpoint.generation_config]),
        "tokenizer_and_template": _digest([chat_hashes, options.default_chat_template_kwargs]),
        "dtype": config.dtype,
        "expert_bits": f"{config.expert_bits or 'as stored'}{code}",
        "quantize": config.quantize or "as stored",
        "fp8_activations": "on" if config.fp8_activations else "off",
        # A page's size sets that of the exact window.
        "cache_type": f"{cache.name}, in pages of {config.page_size}" if cache.packed else cache.name,
        "seed": "unset" if options.seed is None else str(options.seed),
        "plugin_flags": " ".join(sorted(f"{each.name}={each.effective}" for each in flags)) or "defaults",
        **{_LORA + each.name: each.digest[:16] for each in checkpoint.adapters if each.name},
    }


def origin_for(origin: Origin, model: object) -> Origin:
    """The origin of a request for this `model`, which no other adapter bears on."""
    return {
        key: value for key, value in origin.items() if not key.startswith(_LORA) or key == f"{_LORA}{model}"
    }


class LoadedOrigin:
    """The origin of an engine that has just loaded. It is worked out on first use, to keep start-up short."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        weights = [] if config.options.dummy_weights else config.checkpoint.weight_files()
        self._stamps = {path: _stamp(path) for path in (*weights, *_chat_files(config))}
        self._origin: Origin | None = None
        self._lock = threading.Lock()

    def get(self) -> Origin:
        with self._lock:
            if self._origin is None:
                self._check_files()
                origin = origin_of(self._config)
                self._check_files()
                self._origin = origin
            return self._origin

    def _check_files(self) -> None:
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            raise ArcError("the model's files have changed since they were loaded; restart the server")


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        return path.stat().st_size, path.stat().st_mtime_ns
    except OSError:
        return None


def _chat_files(config: EngineConfig) -> list[Path]:
    own = [Path(config.options.chat_template).expanduser()] if config.options.chat_template else []
    return config.checkpoint.tokenizer_files() + own


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _digest(value: object) -> str:
    return hash_json(value)[:16]


def _hashes(files: list[Path]) -> list[str]:
    hashes = []
    with progress_bar("Identifying the weights", len(files)) as advance, ThreadPoolExecutor() as pool:
        for each in pool.map(hash_file, files):
            hashes.append(each)
            advance(1)
    return hashes
