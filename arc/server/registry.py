"""The protocols that are served, over HTTP and in batch files."""

from arc.server import anthropic, openai, responses
from arc.server.protocol import Responder
from arc.types.errors import RequestError

# Routes that belong to no protocol take the key and give errors as the first does.
PROTOCOLS = [openai.PROTOCOL, responses.PROTOCOL, anthropic.PROTOCOL]


def find_responder(url: str) -> type[Responder]:
    responders = {path: kind for protocol in PROTOCOLS for path, kind in protocol.responders.items()}
    if url not in responders:
        raise RequestError(f"url is {url!r}; it must be {' or '.join(responders)}", "url")
    return responders[url]
