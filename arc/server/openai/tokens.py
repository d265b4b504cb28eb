"""`/tokenize` and `/detokenize`."""

from typing import Any

from arc.frontend.request import ChatRequest, Settings
from arc.server.fields import parse
from arc.server.openai import wire
from arc.server.openai.conversation import conversation
from arc.server.protocol import Service
from arc.types.errors import RequestError


def tokenize(service: Service, data: bytes) -> dict[str, Any]:
    body, frontend = parse(wire.TokenizeBody, data), service.frontend
    frontend.check_model(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages", "prompt")
    if body.prompt is None:
        tokens = frontend.tokenize(ChatRequest(conversation=conversation(body), settings=Settings()))
    else:
        tokens = frontend.tokenize(body.prompt, body.add_special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": frontend.limits.max_seq_len}


def detokenize(service: Service, data: bytes) -> dict[str, Any]:
    body = parse(wire.DetokenizeBody, data)
    service.frontend.check_model(body.model)
    return {"prompt": service.frontend.detokenize(body.tokens)}
