"""Loads a drafter's own checkpoint."""

from collections.abc import Callable

from arc.config.resolve import EngineConfig
from arc.engine.build import load_model
from arc.models.causal_lm import Loadable
from arc.models.loading import load_checkpoint, load_dummy, on_meta_device
from arc.weights.checkpoint import Checkpoint


def load_drafter(
    config: EngineConfig, checkpoint: Checkpoint, build: Callable[[Checkpoint | None], Loadable] | None = None
) -> Loadable:
    """A drafter's `Loader`."""
    if build is None:
        return load_model(config, checkpoint)
    dummy = config.options.dummy_weights
    with on_meta_device(config.dtype):
        network = build(None if dummy else checkpoint).requires_grad_(False)
    if dummy:
        load_dummy(network, config.options.seed or 0, config.device)
    else:
        load_checkpoint(network, checkpoint, config.device)
    return network
