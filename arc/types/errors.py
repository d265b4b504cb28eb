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

    @classmethod
    def of(cls, size: str, limit: int) -> "ContextLimitError":
        """Agent frameworks know an overflow only by these words, and then shorten the history."""
        return cls(
            f"prompt is too long: {size} > {limit - 1} maximum. This model's maximum context length is "
            f"{limit} tokens, and that context limit includes the answer",
            "prompt",
        )
