"""Mistakes that a user can mend. They are shown as one message, never as a traceback."""


class ArcError(Exception):
    """Arc cannot go on, and the message says why. Commands exit with status 1."""


class UsageError(ArcError):
    """Options or flags that are wrong, or that cannot be honoured together. Commands exit with status 2."""


class RequestError(ArcError):
    """One request is refused; `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLimitError(RequestError):
    """The prompt is too long."""
