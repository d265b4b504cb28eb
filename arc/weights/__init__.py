"""Finding checkpoints and filling a model's tensors from them."""
