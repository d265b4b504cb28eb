"""Teacher forcing: the engine scores given tokens as a prompt, which reads a lossy cache as decoding does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from arc.engine.engine import Engine
from arc.types.errors import ArcError
from arc.types.request import Logprob, Output, Request

Progress = Callable[[int], None]


@dataclass(frozen=True)
class Trial:
    prompt: list[int]
    scored: int  # how many of its last tokens


def generate(engine: Engine, requests: Sequence[Request], progress: Progress) -> list[Output]:
    """Runs the requests to their end, with `progress(1)` for each. Raises if one fails."""

    def on_output(output: Output) -> None:
        if output.error:
            raise ArcError(output.error)
        if output.finish_reason:
            progress(1)

    return engine.generate(requests, on_output)


def teacher_force(engine: Engine, trials: Sequence[Trial], progress: Progress) -> list[list[Logprob]]:
    """The logprobs of each trial's scored tokens. A request's id is its trial's index."""
    requests = [
        Request(
            id=str(index),
            prompt=trial.prompt,
            max_tokens=1,
            logprobs=1,
            score_from=len(trial.prompt) - trial.scored,
        )
        for index, trial in enumerate(trials)
    ]
    outputs = generate(engine, requests, progress)
    return [output.prompt_logprobs[-trial.scored :] for output, trial in zip(outputs, trials, strict=True)]
