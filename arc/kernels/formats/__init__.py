"""Quantised weights and inputs: their layouts, and coding and decoding them."""
