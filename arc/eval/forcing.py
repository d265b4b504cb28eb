"""Teacher forcing: the engine reads given tokens, and its scored queries read the cache as decoding does."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from arc.types.errors import ArcError
from arc.types.request import Logprob, Output, Request

if TYPE_CHECKING:
    from arc.engine.engine import Engine

Progress = Callable[[int], None]


def generate(engine: "Engine", requests: Sequence[Request], progress: Progress) -> list[Output]:
    """Calls `progress(1)` as each request finishes, and raises if one fails."""

    def note(output: Output) -> None:
        if output.error:
            raise ArcError(output.error)
        if output.finish_reason:
            progress(1)

    return engine.generate(requests, note)


def teacher_force(
    engine: "Engine", prompts: Sequence[list[int]], scored: Sequence[int], progress: Progress
) -> list[list[Logprob]]:
    """The logprobs of each prompt's last `scored` tokens. A request's id is its prompt's index."""
    requests = [
        Request(
            id=str(index),
            prompt=prompt,
            max_tokens=1,
            logprobs=1,
            score_from=len(prompt) - count,
            score_as_decoding=True,
        )
        for index, (prompt, count) in enumerate(zip(prompts, scored, strict=True))
    ]
    outputs = generate(engine, requests, progress)
    return [output.prompt_logprobs[-count:] for output, count in zip(outputs, scored, strict=True)]
