"""OpenAI's chat and completions protocol, with vLLM's tokenizer routes and OpenRouter's listing."""

from arc.server.openai import listings, tokens
from arc.server.openai.responders import ChatResponder, TextResponder, error_body
from arc.server.protocol import ApiProtocol

PROTOCOL = ApiProtocol(
    responders={"/v1/chat/completions": ChatResponder, "/v1/completions": TextResponder},
    queries={"/tokenize": tokens.tokenize, "/detokenize": tokens.detokenize},
    listings={
        "/v1/models": listings.models,
        "/v1/models/{name:.+}": listings.model,
        "/openrouter/v1/models": listings.openrouter_models,
    },
    error_body=error_body,
)
