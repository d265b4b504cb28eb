"""`arc eval`: what a cache type or a weight format costs in quality, measured on the real engine.

`evaluate` runs a task (`text` or `gsm8k`) on an engine for each cache type, and `record` holds the figures.
"""
