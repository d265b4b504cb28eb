"""The model families that ship with Arc. They register like any outside plugin."""
