"""Choosing tokens: masks, the draw, and prompt lookup."""
