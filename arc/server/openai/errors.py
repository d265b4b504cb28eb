"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from arc.frontend.frontend import UnknownModelError
from arc.types.errors import ContextLimitError, RequestError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def refusing(cls, error: RequestError) -> "ApiError":
        if isinstance(error, UnknownModelError):
            return cls(404, str(error), "model_not_found", error.param)
        # Agent frameworks look for this code, and then shorten the history.
        code = "context_length_exceeded" if isinstance(error, ContextLimitError) else None
        return cls(400, str(error), code, error.param)

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}
