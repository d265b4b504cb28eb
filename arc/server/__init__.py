"""The OpenAI-compatible API.

`wire`, `conversation`, `service`, `job` and `choice` lead from a request body to engine requests, and
from their outputs to a response body. They know nothing of HTTP, which the other modules add.
"""
