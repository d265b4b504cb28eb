"""The parts of Gluon, Triton's lower level, that Triton 3.9 renamed."""

from triton.experimental.gluon.language import shared_memory_descriptor
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

tma_load, async_load = (
    getattr(module, "async_load", module.async_copy_global_to_shared) for module in (tma, async_copy)
)
reinterpret = getattr(shared_memory_descriptor, "reinterpret", None) or shared_memory_descriptor._reinterpret
