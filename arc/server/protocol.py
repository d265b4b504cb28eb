"""What an API protocol supplies, and is given. It needs no HTTP library, so batch files can use it too."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from arc.frontend.events import Completion, Event
from arc.frontend.frontend import Frontend, UnknownModelError
from arc.frontend.generation import Generation
from arc.frontend.grammar_check import BusyError
from arc.server.settings import ServerSettings
from arc.types.errors import ContextLimitError, RequestError


class Service(NamedTuple):
    """The served model."""

    frontend: Frontend
    settings: ServerSettings = ServerSettings()
    created: int = 0  # when the server started, in Unix time


class ApiError(Exception):
    """A failed request. Each protocol gives it a body of its own shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def refusing(cls, error: RequestError) -> "ApiError":
        if isinstance(error, UnknownModelError):
            return cls(404, str(error), "model_not_found", error.param)
        if isinstance(error, BusyError):
            return cls(429, str(error), "busy", error.param)
        # Agent frameworks look for this code, and then shorten the history.
        code = "context_length_exceeded" if isinstance(error, ContextLimitError) else None
        return cls(400, str(error), code, error.param)

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}


class ServerEvent(NamedTuple):
    """One server-sent event."""

    data: Any  # sent as JSON
    name: str | None = None


class Tally(NamedTuple):
    """What a batch job's summary takes from one reply."""

    cut_short: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Responder(ABC):
    """One request for a generation: translates its body for the frontend, and the events back."""

    id: str
    stream: bool
    may_be_constrained: bool  # whether `prepare` can include compiling a grammar
    keep_alive: ServerEvent | None = None  # what a quiet stream sends; None is a comment

    @abstractmethod
    def __init__(self, service: Service, body: bytes | dict[str, Any]) -> None:
        """Parses the body. This and `prepare` run off the event loop, and may raise RequestError."""

    @abstractmethod
    def prepare(self) -> Generation:
        """Has the frontend prepare what the body asks for."""

    @abstractmethod
    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def chunks(self, events: dict[int, list[Event]]) -> list[ServerEvent]:
        """What a stream sends for the new events of each choice, of which there may be none."""

    @abstractmethod
    def last_chunks(self, error: ApiError | None) -> list[ServerEvent]:
        """What ends a stream."""

    @staticmethod
    def tally(reply: dict[str, Any]) -> Tally:
        """Sums up a body that `whole` gave, perhaps on another server."""
        return Tally()


Query = Callable[[Service, bytes], dict[str, Any]]  # answers a POST without generating, off the event loop
Listing = Callable[..., dict[str, Any]]  # answers a GET, given the service and the path's variables


def bearer_token(headers: Mapping[str, str]) -> str | None:
    scheme, _, key = headers.get("Authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


@dataclass(frozen=True, kw_only=True)
class ApiProtocol:
    """A protocol's routes by their paths, its errors, and where its clients put the key."""

    responders: Mapping[str, type[Responder]]  # these serve batch files too
    queries: Mapping[str, Query]
    listings: Mapping[str, Listing]
    error_body: Callable[[ApiError], dict[str, Any]]
    read_key: Callable[[Mapping[str, str]], str | None] = bearer_token
    key_header: str = "Authorization: Bearer KEY"  # as a 401 shows it
    request_id_header: str | None = None  # where its clients look for what X-Request-Id has
