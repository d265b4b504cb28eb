"""Choosing tokens: the draw, and prompt lookup."""
