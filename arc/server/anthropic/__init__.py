"""Anthropic's Messages protocol."""

from collections.abc import Mapping

from arc.server.anthropic.responder import MessagesResponder, count_tokens, error_body
from arc.server.protocol import ApiProtocol, bearer_token


def _read_key(headers: Mapping[str, str]) -> str | None:
    return headers.get("x-api-key") or bearer_token(headers)


PROTOCOL = ApiProtocol(
    responders={"/v1/messages": MessagesResponder},
    queries={"/v1/messages/count_tokens": count_tokens},
    listings={},
    error_body=error_body,
    read_key=_read_key,
    key_header="x-api-key: KEY",
    request_id_header="Request-Id",
)
