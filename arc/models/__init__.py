"""The base classes of a model family, and how a model is built and loaded."""
