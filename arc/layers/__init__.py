"""The blocks that plugins build models from."""
