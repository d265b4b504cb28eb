"""OpenAI's Responses protocol."""

from typing import NoReturn

from arc.server.openai.responders import error_body
from arc.server.protocol import ApiError, ApiProtocol, Service
from arc.server.responses.responder import ResponsesResponder


def _stored_response(service: Service, id: str) -> NoReturn:
    raise ApiError(404, "Arc stores no responses; keep each reply's output in the client")


PROTOCOL = ApiProtocol(
    responders={"/v1/responses": ResponsesResponder},
    queries={},
    listings={"/v1/responses/{id}": _stored_response},
    error_body=error_body,
)
