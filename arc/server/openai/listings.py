"""The served model, described for OpenAI's clients and for OpenRouter."""

from pathlib import Path
from typing import Any

from arc.frontend.frontend import Frontend
from arc.quant import METHODS
from arc.server.fields import MAX_STOPS
from arc.server.protocol import Service
from arc.types.request import MAX_TOP_LOGPROBS

# The schema has no name for 3 or 2 bits, so those models state none.
_PRECISIONS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
}


def models(service: Service) -> dict[str, Any]:
    names = [*service.frontend.names, *service.frontend.adapters]
    return {"object": "list", "data": [model(service, name) for name in names]}


def model(service: Service, name: str | None = None) -> dict[str, Any]:
    frontend = service.frontend
    return {
        "id": frontend.check_model(name),
        "object": "model",
        "created": service.created,
        "owned_by": "arc",
        "max_model_len": frontend.limits.max_seq_len,
        **({"parent": frontend.name} if name in frontend.adapters else {}),
    }


def openrouter_models(service: Service) -> dict[str, Any]:
    """The listing in version 2.4 of OpenRouter's provider schema, which rejects any unknown key."""
    frontend, settings = service.frontend, service.settings
    options = frontend.config.options
    formats = [part.packing for part in frontend.config.spec.weights if part.packing]
    coarsest = min((METHODS[name] for name in formats), key=lambda method: method.bits, default=None)
    precision = coarsest.precision if coarsest else _PRECISIONS[frontend.config.dtype]
    context = frontend.limits.max_seq_len

    def pricing(**prices: str | None) -> dict[str, Any]:
        entries = [{"type": kind, "unit": "token", "cost_usd": usd} for kind, usd in prices.items() if usd]
        return {"pricing": entries} if entries else {}

    datacenters = [{"country_code": country} for country in settings.datacenter]
    entry = {
        "schema_version": "2.4",
        "id": frontend.name,
        "name": frontend.name.rstrip("/").rpartition("/")[2],
        "created": service.created,
        "hugging_face_id": "" if Path(options.model_id).is_dir() else options.model_id,
        **({"quantization": precision} if precision else {}),
        # Without prices or real weights there is nothing to sell, and the model stays hidden.
        "is_ready": settings.priced and not options.dummy_weights,
        **({"datacenters": datacenters} if datacenters else {}),
        "input_modalities": [
            {
                "type": "text",
                "supported_inputs": {"max_context_length": {"value": context, "unit": "token"}},
                **pricing(prompt=settings.price_prompt, cached_prompt=settings.price_cached_prompt),
            }
        ],
        "output_modalities": [
            {
                "type": "text",
                "max_length": {"value": context - 1, "unit": "token"},
                "streaming": True,
                "supported_parameters": _parameters(frontend),
                **pricing(completion=settings.price_completion),
            }
        ],
    }
    return {"data": [entry]}


def _parameters(frontend: Frontend) -> dict[str, Any]:
    switches = ["seed", "logit_bias", "logprobs"]
    if codec := frontend.codec:
        switches += ["response_format", "structured_outputs"] if codec.tokenizer.guidance else []
        switches += ["tools"] if codec.format.tools else []
        switches += ["tool_choice"] if codec.format.tools and codec.tokenizer.guidance else []
        switches += ["reasoning"] if any(codec.format.efforts.values()) else []
    return {
        "temperature": {"type": "range", "min": 0, "max": 2},
        "top_p": {"type": "range", "min": 0, "max": 1},
        "min_p": {"type": "range", "min": 0, "max": 1},
        "presence_penalty": {"type": "range", "min": -2, "max": 2},
        "frequency_penalty": {"type": "range", "min": -2, "max": 2},
        "repetition_penalty": {"type": "range", "min": 0.01, "max": 2},
        "top_k": {"type": "integer", "min": 0, "max": frontend.limits.vocab_size},
        "top_logprobs": {"type": "integer", "min": 0, "max": MAX_TOP_LOGPROBS},
        "max_tokens": {"type": "integer", "min": 1, "max": frontend.limits.max_seq_len - 1, "unit": "token"},
        "stop": {"type": "array", "max_items": MAX_STOPS},
        **{name: {"type": "boolean"} for name in switches},
    }
