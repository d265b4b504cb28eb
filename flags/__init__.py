"""Typed `ARC_*` flags. Each is declared once; its parsing, its report and its documentation follow."""

from flags.core import CORE_FLAGS, CUDA_GRAPHS, OVERLAP, PER_SEQ_ADVANCE, RAGGED_ADMISSION, TURBOQUANT_KV
from flags.flag import Flag, FlagError, FlagState, FlagValue, flag_name, show
from flags.flagset import API_KEY_VARIABLE, FlagSet, suggestion

__all__ = [
    "API_KEY_VARIABLE",
    "CORE_FLAGS",
    "CUDA_GRAPHS",
    "OVERLAP",
    "PER_SEQ_ADVANCE",
    "RAGGED_ADMISSION",
    "TURBOQUANT_KV",
    "Flag",
    "FlagError",
    "FlagSet",
    "FlagState",
    "FlagValue",
    "flag_name",
    "show",
    "suggestion",
]
