"""What the layers pass each other. Nothing here imports torch."""
