"""Carrying out a benchmark: its engines, its load, and the verdict on each cell."""
