"""Grade-school maths problems (Cobbe et al., 2021), answered greedily and scored by the final number."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from arc.chat.codec import Codec
from arc.chat.format import Conversation
from arc.eval.estimate import Estimate
from arc.eval.forcing import Progress, generate
from arc.system.textfile import numbered_lines, read_text
from arc.types.errors import UsageError
from arc.types.request import Request

if TYPE_CHECKING:
    from arc.engine.engine import Engine

INSTRUCTION = "Work it out step by step, then give the final number on a line of its own after ####."
NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?\d+(?:,\d{3})*(?:\.\d+)?")


@dataclass(frozen=True)
class Problem:
    prompt: list[int]
    answer: Decimal


class Accuracy(Struct, frozen=True, kw_only=True):
    accuracy: Estimate
    change: Estimate  # against the reference, problem by problem
    cut_short: int  # answers that reached the token limit
    correct: str  # a 1 or a 0 for each problem


def final_number(text: str) -> Decimal | None:
    """The first number after the last ####, or else the last number."""
    _, marker, ending = text.rpartition("####")
    numbers = (NUMBER.findall(ending)[:1] if marker else []) or NUMBER.findall(text)
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def read_problems(path: Path, codec: Codec, limit: int | None) -> list[Problem]:
    problems = []
    for number, line in numbered_lines(read_text(path))[:limit]:
        try:
            entry = json.loads(line)
            question, answer = entry["question"], final_number(str(entry["answer"]))
        except (ValueError, KeyError, TypeError):
            question = answer = None
        if not isinstance(question, str) or answer is None:
            raise UsageError(
                f"{path}, line {number}: expected JSON with a question, and an answer that holds a number"
            )
        conversation = Conversation(
            messages=[{"role": "user", "content": f"{question}\n{INSTRUCTION}"}],
            # Without reasoning, which would not fit in the token limit.
            options=dict(codec.format.efforts.get("none", {})),
        )
        problems.append(
            Problem(codec.tokenizer.encode(codec.render(conversation), add_special_tokens=False), answer)
        )
    if not problems:
        raise UsageError(f"{path} holds no problems")
    return problems


def solve(
    engine: "Engine",
    codec: Codec,
    problems: list[Problem],
    max_tokens: int,
    reference: Accuracy | None,
    progress: Progress,
) -> Accuracy:
    requests = [
        Request(id=str(i), prompt=problem.prompt, max_tokens=max_tokens) for i, problem in enumerate(problems)
    ]
    outputs = generate(engine, requests, progress)
    correct = [
        int(final_number(codec.tokenizer.decode(output.tokens)) == problem.answer)
        for output, problem in zip(outputs, problems, strict=True)
    ]
    before = map(int, reference.correct) if reference else correct
    return Accuracy(
        accuracy=Estimate.of(correct),
        change=Estimate.of(now - then for now, then in zip(correct, before, strict=True)),
        cut_short=sum(output.finish_reason == "length" for output in outputs),
        correct="".join(map(str, correct)),
    )
