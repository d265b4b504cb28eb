"""Reading the rotary embedding's settings, which config.json can spell in three places."""

from collections.abc import Mapping
from typing import Any

import msgspec

from arc.types.rope import Rope

DEFAULT_THETA = 10000.0
_ALSO_AT_THE_TOP = ("rope_theta", "partial_rotary_factor")
_TRAINED = "original_max_position_embeddings"


def read_rope(config: Mapping[str, Any]) -> Rope:
    """The settings in transformers' order of precedence. Raises `ValueError` or msgspec's error.

    Unlike in transformers, a `rope_scaling` that is added to a config keeps the theta of `rope_parameters`.
    """
    top, parameters, scaling = _spellings(config).values()
    if scaling:
        parameters = {key: parameters[key] for key in _ALSO_AT_THE_TOP if key in parameters}
        for key in parameters.keys() & top.keys() - scaling.keys():
            if parameters[key] != top[key]:
                raise ValueError(f"{key} is {top[key]}, but in rope_parameters it is {parameters[key]}")
    positions = config.get("max_position_embeddings", 1)
    settings = {"rope_theta": DEFAULT_THETA, _TRAINED: positions} | top | parameters | scaling
    settings.setdefault("rope_type", settings.get("type", "default"))
    if _TRAINED in top:
        settings[_TRAINED] = top[_TRAINED]
    if settings.get("partial_rotary_factor", 1) != 1:
        raise ValueError(f"partial_rotary_factor is {settings['partial_rotary_factor']}; supported: 1")

    rope = msgspec.convert(settings, Rope)
    for key, value in msgspec.structs.asdict(rope).items():
        if type(value) in (int, float) and not (1 if key == "rope_theta" else 0) < value < 1e30:
            raise ValueError(f"{key} cannot be {value}")
    if rope.factor * rope.original_max_position_embeddings >= 2**31:
        raise ValueError(f"factor times {_TRAINED} is more positions than can be numbered")
    if rope.rope_type == "default" or "factor" in settings:
        return rope
    if rope.rope_type != "yarn":
        raise ValueError(f"rope_type {rope.rope_type} needs a factor")
    return msgspec.structs.replace(rope, factor=positions / rope.original_max_position_embeddings)


def overruled_settings(config: Mapping[str, Any], rope: Rope) -> tuple[str, ...]:
    """A notice for each setting that another spelling of it has beaten."""
    return tuple(
        f"config.json: {place}{key} is {value}, but another spelling beats it with {used}"
        for place, settings in _spellings(config).items()
        for key, value in settings.items()
        if value not in ("default", used := getattr(rope, "rope_type" if key == "type" else key, value))
    )


def _spellings(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings that are given in each place, by its prefix."""
    places = {"": {key: config.get(key) for key in (*_ALSO_AT_THE_TOP, _TRAINED)}}
    for name in ("rope_parameters", "rope_scaling"):
        settings = places[f"{name}."] = config.get(name) or {}
        if not isinstance(settings, dict) or any(isinstance(value, dict) for value in settings.values()):
            raise ValueError(f"{name} must be one object of settings, for all the layers")
    return {
        place: {key: value for key, value in settings.items() if value is not None}
        for place, settings in places.items()
    }
