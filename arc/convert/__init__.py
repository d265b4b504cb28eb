"""`arc convert`: saving a checkpoint with its routed experts requantised."""
