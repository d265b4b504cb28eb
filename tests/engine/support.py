from arc.testing.harness import (
    LENGTHS,
    distributions,
    engine_for,
    kl,
    oracle,
    oracle_logprobs,
    prompts_of,
    requests_for,
    worst_error,
)

__all__ = [
    "LENGTHS",
    "distributions",
    "engine_for",
    "kl",
    "oracle",
    "oracle_logprobs",
    "prompts_of",
    "requests_for",
    "worst_error",
]
